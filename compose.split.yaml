# Split prefill and a shared KV cache, on two GPUs or more. NIXL hands each prompt's cache from `prefill` to `engine`,
# and Mooncake pools both engines' blocks in host memory. It keys them by vLLM's own hashes, which cover the adapter
# and the cache salt, so versions cannot mix.
#   docker compose -f compose.yaml -f compose.split.yaml up
services:
  kv-pool:
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0} # it ships Mooncake
    user: "2000:0"
    init: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    logging: {driver: local}
    restart: unless-stopped
    entrypoint: [mooncake_master]
    command: --rpc_address 0.0.0.0 --rpc_port 50051 --metrics_host 127.0.0.1 --metrics_port 9003
    expose: [50051, 9003]
    # It computes nothing on a GPU, but the image's build of Mooncake links against the driver.
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 50051), 9)"]
      interval: 5s
      start_period: 1m

  engine:
    command: >-
      --host 0.0.0.0 --port 8000 ${VLLM_ARGS:---gpu-memory-utilization 0.4 --max-model-len auto}
      --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_consumer", "kv_connector_extra_config":
      {"connectors": [{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"},
      {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}]}}'
    environment:
      MOONCAKE_CONFIG_PATH: /etc/mooncake.json
      VLLM_NIXL_SIDE_CHANNEL_HOST: engine
      VLLM_NIXL_SIDE_CHANNEL_PORT: "5600"
    expose: [5600]
    configs: &pool-config [{source: mooncake, target: /etc/mooncake.json}]
    ulimits: &pinned-memory {memlock: -1}
    depends_on: &pool-is-up
      kv-pool: {condition: service_healthy}

  prefill:
    extends: {file: compose.yaml, service: engine}
    command: >-
      --host 0.0.0.0 --port 8000 ${PREFILL_ARGS:---max-model-len auto}
      --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_producer", "kv_connector_extra_config":
      {"connectors": [{"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
      {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}]}}'
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-1}
      MOONCAKE_CONFIG_PATH: /etc/mooncake.json
      VLLM_NIXL_SIDE_CHANNEL_HOST: prefill
      VLLM_NIXL_SIDE_CHANNEL_PORT: "5600"
    expose: [5600]
    configs: *pool-config
    ulimits: *pinned-memory
    depends_on: *pool-is-up

  gateway:
    environment:
      FORGEWAY_ENGINE__PREFILL_URLS: '["http://prefill:8000"]'
      FORGEWAY_ENGINE__SHARED_CACHE: "true"
    depends_on:
      prefill: {condition: service_healthy}

configs:
  mooncake:
    content: >-
      {"master_server_address": "kv-pool:50051", "metadata_server": "P2PHANDSHAKE", "protocol": "tcp",
      "global_segment_size": "${KV_POOL_SIZE:-16GB}", "local_buffer_size": "1GB"}
