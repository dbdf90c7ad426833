version: 1
description: The transfer takes a request's first block for its state slot
source: https://github.com/vllm-project/tpu-inference/pull/2652
model: toy-hybrid
patches: [state-transferred-by-block-id]
