# Two images: `gateway`, which has no torch, and `trainer`, which also holds the built-in engine.
FROM python:3.11-slim AS base
# Every install, and every build of a package, takes its versions from the lock file.
COPY requirements.lock /opt/requirements.lock
ENV UV_CONSTRAINT=/opt/requirements.lock UV_BUILD_CONSTRAINT=/opt/requirements.lock
RUN pip install --no-cache-dir --constraint /opt/requirements.lock uv
# The user that vLLM's image has, so that all services share the weights and the model cache. A new volume takes its
# owner from the folder that it is first mounted on.
RUN useradd --uid 2000 --gid 0 --no-user-group --create-home forgeway \
    && install -d -o 2000 -g 0 /data /data/weights /models /launch /database-key
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 PYTHONUNBUFFERED=1 FORGEWAY_HOME=/data HF_HOME=/models
WORKDIR /opt/forgeway
COPY . .

# The installs are editable so that vLLM's extension stays at a known path, which compose.yaml mounts for vLLM.
FROM base AS gateway
RUN uv pip install --editable ".[gateway,parquet]"
USER 2000:0
EXPOSE 8400
CMD ["forgeway", "gateway", "--host", "0.0.0.0"]

FROM base AS trainer
# Triton builds its kernels' launchers with a C compiler, and torch.compile needs a C++ one.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ARG TORCH_BACKEND=cu130
RUN uv pip install --torch-backend "$TORCH_BACKEND" --editable ".[trainer,engine,parquet,trackers]"
USER 2000:0
CMD ["forgeway", "trainer"]
