# No GPU: the built-in engine stands in for vLLM.
#   docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  engine:
    image: !reset null
    build: &cpu-build
      context: .
      target: trainer
      args: {TORCH_BACKEND: cpu}
    entrypoint: !reset null
    command: [forgeway, engine, --host, 0.0.0.0, --port, "8000"]
    working_dir: !reset null
    environment: !override
      FORGEWAY_CONFIG: /etc/forgeway.toml
      FORGEWAY_MODEL:
      HF_HOME: /models
      HF_TOKEN:
    volumes: !override
      - models:/models
      - weights:/data/weights:ro
      - type: bind
        source: ${SETTINGS_FILE:-/dev/null}
        target: /etc/forgeway.toml
        read_only: true
        bind: {create_host_path: false}
    deploy: !reset null

  trainer:
    build: *cpu-build
    environment: {CUDA_VISIBLE_DEVICES: "", ENGINE_GPUS: ""}
    deploy: !reset null
