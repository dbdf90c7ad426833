version: 1
description: Abandoned transfers are reclaimed only when a new request runs
source: https://github.com/NVIDIA/TensorRT-LLM/pull/12313
model: toy
patches: [timeout-cleanup-needs-new-work-to-run]
