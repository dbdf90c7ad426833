version: 1
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/decode.py
model: toy
patches: [h3-intake-ignores-decode-reserve]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 14, num_reserved_decode_tokens: 16}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
