# `nes cluster build` assembles the context from the installed distribution.
# The layers are ordered from slow and rarely changed to fast and often changed.
ARG BASE=python:3.11-slim
FROM ${BASE}

# Lines of output appear at once, and HOME exists for any user id. A mounted host directory may hide /tmp.
ENV PYTHONPATH=/opt/nestream/packages:/opt/nestream/dependencies \
    NUMBA_CACHE_DIR=/opt/nestream/kernel-cache \
    ORT_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1 \
    TMPDIR=/opt/nestream/tmp \
    HOME=/opt/nestream/tmp
RUN mkdir -p -m 1777 /data /opt/nestream/tmp
WORKDIR /data
CMD ["nes-worker", "--grpc=:8080", "--data_address=:9090"]

# requirements.txt and, for a site that is offline, the wheels that it names.
COPY dependencies /opt/nestream/install
# Official images come without the bytecode of the standard library.
RUN cd /opt/nestream/install \
    && python -m pip install --quiet --no-cache-dir --no-compile --disable-pip-version-check \
        --only-binary :all: --root-user-action=ignore --target ../dependencies --requirement requirements.txt \
    && python -m compileall -q -j 0 -x '/(tests?|site-packages|pip)/' ../dependencies \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# The cache is keyed by CPU model. On another model a worker compiles again, so any user may write there.
COPY kernels /opt/nestream/packages
RUN umask 0 && python -B /opt/nestream/packages/nes_compose/compile_kernels.py

COPY rest /
RUN python -m compileall -q -j 0 /opt/nestream/packages

USER 10001:10001
