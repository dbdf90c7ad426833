x-server: &server
  image: vllm/vllm-openai:latest
  command: >
    Qwen/Qwen3-8B --tensor-parallel-size ${TP:-2} --block-size 16
    --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
services:
  first:
    <<: *server
    deploy: {replicas: 2}
  second:
    image: mine
    environment: [SIZE=4]
    entrypoint: [bash, -c]
    command:
    - |
      vllm serve Qwen/Qwen3-8B -tp $$SIZE --block-size 16 \
        --kv-transfer-config.kv_role kv_consumer --kv-transfer-config.kv_connector NixlConnector
