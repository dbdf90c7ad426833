version: 1
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/decode.py
seed: 1
model: toy
patches: [h2-transfers-unpolled-while-retracted]
page_size: 2
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 17, num_reserved_decode_tokens: 4}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 7, samples: 2}
  - {input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_write, request: 1, by_ms: 3121}
