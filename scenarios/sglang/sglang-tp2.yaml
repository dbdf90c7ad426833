description: A model of SGLang with two ranks on each side, to compare with the release
scheduler: sglang-0.5.3
model: toy
timing: {}
prefill: {tp_size: 2}
decode: {tp_size: 2}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz:
  profile: sglang
  ranges:
    prefill.disable_overlap_schedule: [false, true]
    decode.disable_overlap_schedule: [false, true]
    prefill.disable_radix_cache: [false, false, true]
