version: 1
description: A lease runs out while its request waits for room on decode
source: https://github.com/vllm-project/vllm/pull/41383
model: toy
transfer: {mode: pull}
patches: [lease-not-renewed-while-queued]
