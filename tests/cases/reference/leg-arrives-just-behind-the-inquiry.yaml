version: 1
seed: 2
model: toy
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 9, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 90}
timeouts: {bootstrap_s: 2, waiting_s: 0.25, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 5}
  - {input_tokens: 1, output_tokens: 8}
  - {at_s: 0.65, input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_leg, request: 2, role: decode, by_ms: 375}
