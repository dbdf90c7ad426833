version: 1
description: Every feature of the scheduler at once, on a toy model, for pdsim fuzz
model: toy-swa-hybrid
speculative: {}
lora: {}
priority: {}
prefill: {enable_hierarchical_cache: true}
decode: {enable_radix_cache: true}
workload: {requests: 40, input_tokens: 48, prefix_tokens: 32, prefixes: 2, output_tokens: 16}
fuzz:
  ranges:
    model: [toy-swa-hybrid, toy-swa-hybrid, toy-hybrid]  # a window rules out recomputing a failed read
    transfer.mode: [push, pull]
    prefill.tp_size: [1, 1, 2]
    prefill.pp_size: [1, 1, 1, 2]
    prefill.disable_overlap_schedule: [false, false, true]
    decode.tp_size: [1, 1, 2]
    decode.disable_overlap_schedule: [false, false, true]
