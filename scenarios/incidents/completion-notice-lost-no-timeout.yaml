version: 1
description: Decode waits without a limit for a completion notice that can be lost
source: https://github.com/NVIDIA/TensorRT-LLM/issues/17665
model: toy
patches: [completion-notice-lost-no-timeout]
