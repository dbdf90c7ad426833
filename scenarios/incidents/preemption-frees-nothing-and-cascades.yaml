version: 1
description: A victim with a step in flight frees nothing, so all are retracted
source: https://github.com/vllm-project/vllm/pull/49675
model: toy
patches: [preemption-frees-nothing-and-cascades]
