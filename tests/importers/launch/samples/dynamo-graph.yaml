apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata: {name: disagg}
spec:
  envs: [{name: MODEL, value: deepseek-ai/DeepSeek-R1}]
  services:
    Frontend:
      replicas: 1
      extraPodSpec: {mainContainer: {command: [python3, -m, dynamo.frontend, --router-mode, kv]}}
    First:
      subComponentType: decode
      replicas: 1
      multinode: {nodeCount: 4}
      resources: {limits: {gpu: "8"}}
      extraPodSpec:
        mainContainer:
          command: [/bin/sh, -c]
          args:
          - python3 -m dynamo.vllm --model $MODEL -dp 32 --max-num-seqs 8 --block-size 128
    Second:
      replicas: 2
      extraPodSpec:
        mainContainer:
          command: [python3, -m, dynamo.vllm]
          args: [--model, $(MODEL), --is-prefill-worker, -tp, "16", --block-size, "128",
                 --max-num-batched-tokens, 16K, --no-enable-prefix-caching]
