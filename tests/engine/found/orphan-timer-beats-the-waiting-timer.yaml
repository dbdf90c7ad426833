version: 1
seed: 30007
description: On a busy prefill whose clock runs fast, a room's timer beats decode's own
model: toy
prefill: {replicas: 2, tp_size: 2, pp_size: 2, max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
router: {policy: random}
link: {socket_buffer_messages: 1}
timing: {prefill_ms: 150, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 0.25, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {at_s: 0.07, input_tokens: 1, output_tokens: 1, samples: 2}
  - {at_s: 0.01, input_tokens: 1, output_tokens: 1}
faults:
- kind: clock_drift
  when: {point: destinations_before_request, request: 2, rank: 3}
  after_ms: 45
  role: prefill
  replica: 1
  rank: 3
  percent: 100
