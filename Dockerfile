# The serving image: no torch, no root, and nothing written outside /tmp.
# See docs/guides/deployment.md.
FROM python:3.11-slim-bookworm AS base
# Kernels compiled for a specific CPU model would be recompiled on any other.
ENV PATH=/opt/clickodds/bin:$PATH \
    NUMBA_CPU_NAME=generic

FROM base AS install
WORKDIR /src
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY cli cli
COPY core core
COPY service service
COPY training training
RUN python -m venv /opt/clickodds \
    && /opt/clickodds/bin/pip install --no-cache-dir -c requirements.txt '.[serve]'

# Compiles the kernels by serving a random model. Only the kernel cache is copied from this stage.
FROM install AS kernels
# hadolint ignore=DL3008,DL3013
RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir -c requirements.txt onnx psutil
COPY tests/support tests/support
COPY deploy/image deploy/image
RUN NUMBA_CACHE_DIR=/opt/kernels python -m deploy.image.compile_kernels \
    && chmod -R a+rX /opt/kernels

FROM base
COPY --from=install /opt/clickodds /opt/clickodds
COPY --from=kernels /opt/kernels /opt/kernels
COPY --chmod=755 deploy/image/entrypoint /opt/entrypoint
ENV CLICKODDS_HOST=0.0.0.0 \
    CLICKODDS_PORT=8000 \
    HOME=/tmp
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=60s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['CLICKODDS_PORT'])); c.request('GET', '/health/ready'); assert c.getresponse().status == 200"]
ENTRYPOINT ["/opt/entrypoint"]
CMD ["serve"]
