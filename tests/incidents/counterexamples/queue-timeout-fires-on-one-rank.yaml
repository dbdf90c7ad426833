version: 1
source: https://github.com/sgl-project/sglang/pull/37143
model: toy
patches: [queue-timeout-fires-on-one-rank]
prefill: {tp_size: 2, max_total_tokens: 3}
decode: {tp_size: 2, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 2}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1}
faults:
- kind: pause
  when: {point: prefill.inflight}
  role: prefill
  rank: 0
  for_ms: 2200
