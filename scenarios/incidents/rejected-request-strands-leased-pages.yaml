version: 1
description: Decode turns a request away, and nobody tells prefill
source: https://github.com/vllm-project/vllm/pull/41269
model: toy
transfer: {mode: pull}
patches: [rejected-request-strands-leased-pages]
