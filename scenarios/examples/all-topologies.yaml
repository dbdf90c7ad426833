version: 1
description: "For `pdsim fuzz`: draws TP, PP, DP attention, replicas, loops and models too"
model: toy
workload: {requests: 50, input_tokens: 32, output_tokens: 8}
fuzz:
  ranges:
    model: [toy, toy-mha, toy-gqa, toy-mla]
    prefill.replicas: [1, 1, 2]
    prefill.tp_size: [1, 1, 2, 2, 4]
    prefill.pp_size: [1, 1, 1, 2, 3]
    prefill.dp_size: [1, 1, 2]
    prefill.enable_dp_attention: [false, true]
    prefill.disable_overlap_schedule: [false, true]
    prefill.disable_radix_cache: [false, false, true]
    decode.replicas: [1, 1, 2]
    decode.tp_size: [1, 1, 2, 2, 4]
    decode.dp_size: [1, 1, 2]
    decode.enable_dp_attention: [false, true]
    decode.disable_overlap_schedule: [false, true]
    router.policy: [round_robin, random, power_of_two, cache_aware]
