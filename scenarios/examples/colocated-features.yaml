version: 1
description: A colocated server with mixed batches and every feature that it can have, for pdsim fuzz
model: toy-swa-hybrid
colocated: true
speculative: {}
lora: {}
priority: {}
prefill: {enable_hierarchical_cache: true, enable_mixed_chunk: true}
workload: {requests: 40, input_tokens: 48, prefix_tokens: 32, prefixes: 2, output_tokens: 16}
fuzz:
  ranges:
    model: [toy-swa-hybrid, toy]
    prefill.enable_mixed_chunk: [true, true, false]
    decode.tp_size: [1, 1, 2]
    decode.disable_overlap_schedule: [false, false, true]
