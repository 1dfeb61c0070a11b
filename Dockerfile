# Targets: `planner` (the default) serves plans, and `worker` runs them on GPUs. See docs/deployment.md.
# The base needs Debian's tools and Python 3.11 or later, with venv.
ARG BASE_IMAGE=python:3.12-slim-bookworm


FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/shardwright/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home --home-dir /data shardwright && python3 -m venv /opt/shardwright


FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


# These two stages see only pyproject.toml, so that a change to the code does not install torch again.
FROM base AS planner-dependencies
# pip's own torch brings several GB of CUDA libraries; uv knows where the CPU build is.
ARG CPU_TORCH=""
COPY pyproject.toml /source/
RUN if [ -n "$CPU_TORCH" ]; then pip install ${CPU_TORCH}; else \
      pip install uv && uv pip install --no-cache --python /opt/shardwright --torch-backend cpu torch \
      && pip uninstall --yes uv; fi \
    && touch /source/README.md \
    && pip install "/source[hf,onnx,postgres]" && pip uninstall --yes shardwright && rm -r /source


FROM base AS worker-dependencies
ARG GPU_TORCH="torch"
# torch.compile, which a plan may ask for, builds its kernels' launchers with a C++ compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists
COPY pyproject.toml /source/
RUN pip install ${GPU_TORCH} && touch /source/README.md \
    && pip install "/source[torch]" && pip uninstall --yes shardwright && rm -r /source


FROM worker-dependencies AS worker
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && rm -r /wheel
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility SHARDWRIGHT_HEALTH_FILE=/data/worker-health
USER 10001
WORKDIR /data
HEALTHCHECK --interval=30s --start-period=60s CMD find "$SHARDWRIGHT_HEALTH_FILE" -mmin -2 | grep -q .
ENTRYPOINT ["shardwright"]
CMD ["worker"]


FROM planner-dependencies AS planner
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && rm -r /wheel
# Listening on every address makes the service insist on SHARDWRIGHT_TOKEN.
ENV SHARDWRIGHT_HOST=0.0.0.0 SHARDWRIGHT_PORT=8000
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s CMD python -c "import http.client, os; \
connection = http.client.HTTPConnection('127.0.0.1', int(os.environ['SHARDWRIGHT_PORT']), timeout=5); \
connection.request('GET', '/healthz'); assert connection.getresponse().status == 200"
ENTRYPOINT ["shardwright"]
CMD ["serve"]
