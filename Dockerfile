# Any image with Python 3.15, its venv module, and a shell.
ARG BASE=docker.io/library/python:3.15-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# pip and the build backend stay in /tools, out of the final image.
RUN python3 -m venv /tools \
    && /tools/bin/pip install hatchling==1.33.0 \
    && python3 -m venv --without-pip /opt/podgc
COPY requirements.txt ./
RUN /tools/bin/pip --python /opt/podgc/bin/python install \
    --no-deps --no-compile --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md ./
COPY podgc podgc
# Unchecked hashes keep the bytecode valid when a builder resets the files' times.
RUN /tools/bin/hatchling build -t wheel \
    && /tools/bin/pip --python /opt/podgc/bin/python install --no-deps --no-compile dist/*.whl \
    && /tools/bin/pip --python /opt/podgc/bin/python check \
    && python3 -m compileall -q --invalidation-mode unchecked-hash /opt/podgc/lib

FROM ${BASE}
# The python images ship their standard library without bytecode, and a read-only root could
# never cache it.
RUN python3 -m compileall -q -x '/(test|tests|idlelib|lib2to3|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/podgc /opt/podgc
ENV PATH=/opt/podgc/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["podgc"]
# Deleting pods has to be asked for: the manifests pass `run`.
CMD ["--help"]
