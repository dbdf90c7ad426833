version: 1
kind: window
description: A rank whose allocation fails skips the registration that its peer waits in
source: https://github.com/NVIDIA/TensorRT-LLM/pull/12125
allocation_may_fail: true
repair: {vote: true}
