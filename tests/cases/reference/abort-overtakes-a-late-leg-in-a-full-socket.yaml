version: 1
seed: 2
model: toy
prefill: {max_total_tokens: 1024}
decode: {replicas: 2, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 2}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1, samples: 2}
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1}
  - {at_s: 0.07, input_tokens: 1, output_tokens: 1}
faults:
- kind: pause
  when: {point: prefill.inflight, request: 1}
  role: prefill
  for_ms: 2200
- {kind: delay_leg, request: 0, role: prefill, by_ms: 210}
