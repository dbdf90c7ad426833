version: 1
description: Prefill frees a waiting request's pages on a timer, and decode reads them all the same
source: https://github.com/vllm-project/vllm/issues/21570
model: toy
transfer: {mode: pull}
patches: [read-after-lease-expiry-is-served]
