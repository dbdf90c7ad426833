apiVersion: workloads.x-k8s.io/v1alpha1
kind: RoleBasedGroup
metadata: {name: pd}
spec:
  roles:
  - name: router
    template: {spec: {containers: [{command: [python, -m, sglang_router.launch_router, --policy, random]}]}}
  - name: prefill
    replicas: 2
    leaderWorkerSet:
      size: 2
      patchLeaderTemplate: {metadata: {labels: {role: leader}}}
    template:
      spec:
        containers:
        - command:
          - sh
          - -c
          - >-
            python3 -m sglang.launch_server --model-path Qwen/Qwen3-8B --disaggregation-mode prefill
            --tp 4 --nnodes $(LWS_GROUP_SIZE) --node-rank $(LWS_WORKER_INDEX)
  - name: decode
    replicas: 3
    template:
      spec:
        containers:
        - args: [--model-path, Qwen/Qwen3-8B, --disaggregation-mode=decode, --tp, 2]
          command: [sglang, serve]
