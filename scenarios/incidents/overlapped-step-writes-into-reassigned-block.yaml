version: 1
description: An ended request's last step overwrites newly received KV
source: https://github.com/vllm-project/vllm/pull/45357
model: toy
patches: [overlapped-step-writes-into-reassigned-block]
