version: 1
source: https://github.com/sgl-project/sglang/pull/31144
model: toy
patches: [blocking-send-to-dead-peer-wedges-scheduler]
prefill: {max_total_tokens: 1024}
decode: {tp_size: 2, dp_size: 2, enable_dp_attention: true, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 2}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1, samples: 2}
  - {at_s: 0.01, input_tokens: 1, output_tokens: 1}
faults:
- kind: crash
  when: {point: prefill.forward, request: 0}
  role: decode
  restart_after_ms: 5
- kind: crash
  when: {point: prefill.quarantine, request: 0}
  role: prefill
  restart_after_ms: 5
