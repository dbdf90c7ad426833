version: 1
description: A rank enters a collective only if its own pool is full
source: https://github.com/NVIDIA/TensorRT-LLM/pull/14020
model: toy
patches: [collective-gated-on-local-free-blocks]
prefill: {tp_size: 2, disable_overlap_schedule: true}
