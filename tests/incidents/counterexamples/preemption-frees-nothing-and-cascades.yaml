version: 1
source: https://github.com/vllm-project/vllm/pull/49675
model: toy
patches: [preemption-frees-nothing-and-cascades]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 46, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 1}
timing: {prefill_ms: 150, decode_ms: 90}
timeouts: {bootstrap_s: 0.15, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 26, samples: 2}
  - {input_tokens: 2, output_tokens: 1}
  - {at_s: 0.16, input_tokens: 4, output_tokens: 20}
faults:
- {kind: delay_message, message: destinations, request: 1, by_ms: 2200}
