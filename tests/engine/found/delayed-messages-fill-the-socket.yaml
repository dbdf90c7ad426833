version: 1
description: Delayed statuses come all at once, and some find the socket full
model: toy
prefill: {tp_size: 2, max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 2}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {at_s: 0.072, input_tokens: 1, output_tokens: 1, prefix: 1}
  - {at_s: 0.102, input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_message, message: status, request: 0, by_ms: 590}
- kind: pause
  when: {point: prefill.done, request: 0}
  role: decode
  for_ms: 2140
