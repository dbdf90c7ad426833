apiVersion: v1
kind: ConfigMap
metadata: {name: common}
data:
  MODEL: /weights/Qwen3-8B
  decode.sh: |
    exec sglang serve "$MODEL" --disaggregation-mode decode --page-size 64 \
      --tp $((8 * LWS_GROUP_SIZE)) --attn-dp-size 16 --nnodes $LWS_GROUP_SIZE --node-rank $INDEX
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: first}
spec:
  replicas: 3
  leaderWorkerTemplate:
    size: 2
    leaderTemplate: &pod
      spec:
        containers:
        - name: server
          command: [python3, -m, sglang.launch_server]
          args: [--model-path, $(MODEL), --disaggregation-mode, prefill, --tp, $(TP), --page-size,
                 "64", --nnodes, $(LWS_GROUP_SIZE), --node-rank, $(LWS_WORKER_INDEX)]
          envFrom: [configMapRef: {name: common}]
          env:
          - {name: TP, value: "16"}
          - {name: SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT, value: "600"}
          - {name: LWS_WORKER_INDEX, valueFrom: {fieldRef: {fieldPath: metadata.labels}}}
          resources: {limits: {nvidia.com/gpu: 8}}
          livenessProbe: {exec: {command: [sh, -c, "ps ax | cut -f sglang.launch_server"]}}
    workerTemplate: *pod
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: second}
spec:
  replicas: 4
  template:
    spec:
      containers:
      - command: [bash, /scripts/decode.sh]
        envFrom: [configMapRef: {name: common}]
        env:
        - {name: LWS_GROUP_SIZE, value: "2"}
        - {name: INDEX, valueFrom: {fieldRef: {fieldPath: metadata.labels}}}
