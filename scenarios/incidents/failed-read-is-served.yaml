version: 1
description: A read fails, and decode answers from whatever its pages held
source: https://github.com/vllm-project/vllm/issues/52234
model: toy
transfer: {mode: pull}
patches: [failed-read-is-served]
