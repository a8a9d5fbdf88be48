"""Generates TLS certificates with the `openssl` command."""

import subprocess


def issue_certificate(directory, name, *flags):
    cert, key = directory / f"{name}.pem", directory / f"{name}.key"
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(
        [*request, "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *flags],
        check=True,
        capture_output=True,
    )
    return cert, key


def issue_certificate_from_minimal_ca(directory, host):
    """Creates a CA and a certificate for `host` in `directory`, and returns `(ca_cert, cert, key)` paths.

    As in mosquitto-tls(7), the CA has no key usage extension, and the certificate has no extensions.
    """
    ca_cert, ca_key = issue_certificate(directory, "ca", "-extensions", "v3_ca")
    cert, key = issue_certificate(directory, host)
    request = directory / f"{host}.csr"
    for arguments in (
        ["req", "-new", "-key", key, "-subj", f"/CN={host}", "-out", request],
        ["x509", "-req", "-in", request, "-CA", ca_cert, "-CAkey", ca_key, "-CAcreateserial", "-out", cert],
    ):
        subprocess.run(["openssl", *arguments], check=True, capture_output=True)
    return ca_cert, cert, key
