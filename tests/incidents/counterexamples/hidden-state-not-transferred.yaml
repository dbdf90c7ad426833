version: 1
source: https://github.com/sgl-project/sglang/pull/7242
model: toy
patches: [hidden-state-not-transferred]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 2}
speculative: {num_draft_tokens: 2, accept_length: 2}
