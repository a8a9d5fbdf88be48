"""Builds a Docker base image from the local Python interpreter, so that tests need no image registry."""

import hashlib
import re
import subprocess
import sys
import sysconfig
import tarfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

REPOSITORY = "nestream-test-base"

_STDLIB = Path(sysconfig.get_path("stdlib"))
_EXCLUDED_PATTERN = re.compile(
    r"/(__pycache__|site-packages|test|idlelib|lib2to3|tkinter|ensurepip|config-3[^/]*)$"
)
# The shared libraries that binary wheels may link against without bundling them.
_SYSTEM_LIBRARIES = r"lib(?:stdc\+\+|gcc_s|z|m|dl|rt|util|pthread|resolv|nss_dns|nss_files)\.so\.\d+"


def ensure_base_image(client):
    tag = hashlib.sha256(sys.version.encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    if not client.images.list(f"{REPOSITORY}:{tag}"):
        with TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                _add_root_filesystem(archive)
            file.seek(0)
            changes = ["ENV PATH=/usr/local/bin:/bin LD_LIBRARY_PATH=/usr/local/lib"]
            client.api.import_image_from_data(file, REPOSITORY, tag, changes)
    return f"{REPOSITORY}:{tag}"


def _add_root_filesystem(archive):
    programs = {sys.executable: "usr/local/bin/python", "/bin/sh": "bin/sh", "/bin/mkdir": "bin/mkdir"}
    ldd_output = _capture_output("ldd", *programs, *_STDLIB.glob("lib-dynload/*.so"))
    ldconfig_output = _capture_output("/sbin/ldconfig", "-p")
    libraries = re.findall(r"\t(\S+) => (/\S+)", ldd_output)
    libraries += re.findall(rf"\t({_SYSTEM_LIBRARIES}) \(libc6,[^)]*64[^)]*\) => (\S+)", ldconfig_output)
    stdlib = f"usr/local/lib/{_STDLIB.name}"
    host_paths = {name: path for path, name in programs.items()}
    host_paths |= {f"usr/local/lib/{Path(name).name}": path for name, path in libraries}
    host_paths |= {loader[1:]: loader for loader in re.findall(r"\t(/\S+) \(", ldd_output)}
    host_paths |= {stdlib: _STDLIB, f"{stdlib}/pip": Path(find_spec("pip").origin).parent}
    for name, path in host_paths.items():
        archive.add(path, name, filter=lambda entry: None if _EXCLUDED_PATTERN.search(entry.name) else entry)
    temporary = tarfile.TarInfo("tmp")
    temporary.type, temporary.mode = tarfile.DIRTYPE, 0o1777
    archive.addfile(temporary)


def _capture_output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
