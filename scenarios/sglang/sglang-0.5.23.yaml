description: The model of SGLang 0.5.23, to fuzz or to compare with the release
scheduler: sglang-0.5.23
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz:
  profile: sglang
  ranges:
    prefill.tp_size: [1, 1, 1, 2]
    decode.tp_size: [1, 1, 1, 2]
    prefill.disable_overlap_schedule: [false, true]
    decode.disable_overlap_schedule: [false, true]
    prefill.disable_radix_cache: [false, false, true]
