version: 1
source: https://github.com/sgl-project/sglang/pull/31869
model: toy
patches: [pp-repoll-after-consensus]
prefill: {pp_size: 2, max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
faults:
- kind: abort
  when: {point: router.submitted, request: 0}
  after_ms: 30
  request: 0
