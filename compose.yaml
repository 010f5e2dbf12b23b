# Postgres, vLLM, the gateway and the trainer on one machine with a GPU. docs/guides/deploy.md lists the variables.
name: forgeway

x-settings: &settings
  FORGEWAY_HOME: /data
  FORGEWAY_CONFIG: /etc/forgeway.toml
  FORGEWAY_MODEL:
  FORGEWAY_DATABASE_URL: postgresql://forgeway@postgres:5432/forgeway
  FORGEWAY_ENGINE__URLS: '["http://engine:8000"]'
  PGPASSFILE: /data/pgpass
  HF_HOME: /models
  HF_TOKEN:

x-hardened: &hardened
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local} # unlike the default driver, it rotates

x-forgeway: &forgeway
  <<: *hardened
  build: {context: ., target: gateway}
  env_file: &variables [{path: .env, required: false}]
  environment: *settings
  volumes:
    - &home home:/data
    - &weights weights:/data/weights
    - &models models:/models
    - &settings-file
      type: bind
      source: ${SETTINGS_FILE:-/dev/null}
      target: /etc/forgeway.toml
      read_only: true
      bind: {create_host_path: false}

# Each service sees every GPU, and CUDA_VISIBLE_DEVICES picks its own.
x-gpus: &gpus
  resources:
    reservations:
      devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  # Generates the keys once, and writes the vLLM command line that the settings need.
  setup:
    <<: *forgeway
    volumes: [*home, *weights, *models, *settings-file, "launch:/launch", "database-key:/database-key"]
    command:
      - sh
      - -ec
      - |
        generate() { test -s "$$1" || python -c 'import secrets; print(secrets.token_hex(24))' > "$$1"; }
        generate /database-key/password # Postgres runs as another user, and must read it
        forgeway engine --print-vllm-command > /launch/vllm-command
        umask 077
        generate /data/agent_key
        echo "*:*:*:forgeway:$$(cat /database-key/password)" > /data/pgpass

  postgres:
    <<: *hardened
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: forgeway
      POSTGRES_DB: forgeway
      POSTGRES_PASSWORD_FILE: /database-key/password
    volumes:
      - database:/var/lib/postgresql/data
      - database-key:/database-key:ro
    shm_size: 1gb
    expose: [5432]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      # Over TCP: while the image first sets the database up, a server that will not stay answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, forgeway]
      interval: 5s
      start_period: 1m

  # vLLM's routes can replace the weights and need no key: never publish its port.
  engine:
    <<: *hardened
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    user: "2000:0"
    restart: unless-stopped
    entrypoint: [python3, /opt/forgeway/engine/vllm_extension/forgeway_flags.py, /launch/vllm-command]
    command: --host 0.0.0.0 --port 8000 ${VLLM_ARGS:---gpu-memory-utilization 0.4 --max-model-len auto}
    working_dir: /home/vllm
    env_file: *variables
    environment:
      CUDA_VISIBLE_DEVICES: ${ENGINE_GPUS:-0}
      FORGEWAY_ADMIN_KEY: "" # .env may hold these two, and an engine has no use for them
      FORGEWAY_AGENT_KEY: ""
      HF_HOME: /models
      HF_TOKEN:
      VLLM_NO_USAGE_STATS: "1"
    volumes:
      - *models
      - launch:/launch:ro
      - weights:/data/weights:ro
      - ./engine/vllm_extension:/opt/forgeway/engine/vllm_extension:ro # where Forgeway's own image has it
    shm_size: 16gb
    expose: [8000]
    deploy: *gpus
    depends_on:
      setup: {condition: service_completed_successfully, restart: true}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=9)"]
      interval: 10s
      start_period: 60m # the first start downloads the model

  gateway:
    <<: *forgeway
    restart: unless-stopped
    command:
      - sh
      - -ec
      - |
        export FORGEWAY_AGENT_KEY="$${FORGEWAY_AGENT_KEY:-$$(cat /data/agent_key)}"
        exec forgeway gateway --host 0.0.0.0 --port 8400
    expose: [8400]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8400}:8400"]
    stop_grace_period: 130s # it gives the calls in flight two minutes
    depends_on:
      postgres: {condition: service_healthy}
      engine: {condition: service_healthy}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8400/health', timeout=9)"]
      interval: 10s
      start_period: 5m

  trainer:
    <<: *forgeway
    build:
      context: .
      target: trainer
      args: {TORCH_BACKEND: "${TORCH_BACKEND:-cu130}"}
    restart: unless-stopped # with --stay it does not exit at train.max_steps, and so is not started over and over
    command:
      - sh
      - -ec
      - |
        # On a GPU that vLLM uses too, take only what vLLM leaves, unless the settings give another share.
        shared=$$(echo "$$TRAINER_GPUS,$$ENGINE_GPUS" | tr -d ' ' | tr , '\n' | sort | uniq -d)
        if test -n "$$shared" && ! grep -q '^[^#]*gpu_memory_fraction' "$$FORGEWAY_CONFIG"; then
          export FORGEWAY_TRAIN__GPU_MEMORY_FRACTION="$${FORGEWAY_TRAIN__GPU_MEMORY_FRACTION:-0.55}"
        fi
        # vLLM must measure the free memory first, and after a reboot Docker ignores `depends_on`.
        probe="import urllib.request as r; r.urlopen('http://engine:8000/health', timeout=9)"
        while test -n "$$shared" && ! python3 -c "$$probe" 2>/dev/null; do
          echo "waiting for vLLM, which shares GPU $$shared"
          sleep 5
        done
        ranks=$$(echo "$$TRAINER_GPUS" | tr , ' ' | wc -w)
        test "$$ranks" -gt 1 || exec forgeway trainer --stay
        exec torchrun --standalone --nproc-per-node "$$ranks" -m forgeway.trainer --stay
    environment:
      <<: *settings
      CUDA_VISIBLE_DEVICES: ${TRAINER_GPUS:-0}
      ENGINE_GPUS: ${ENGINE_GPUS:-0}
      TRAINER_GPUS: ${TRAINER_GPUS:-0}
    shm_size: 16gb
    deploy: *gpus
    depends_on:
      postgres: {condition: service_healthy}
      engine: {condition: service_healthy}

volumes:
  database:
  database-key:
  home:
  launch:
  models:
  weights:
