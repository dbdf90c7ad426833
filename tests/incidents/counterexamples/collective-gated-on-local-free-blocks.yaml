version: 1
source: https://github.com/NVIDIA/TensorRT-LLM/pull/14020
model: toy
patches: [collective-gated-on-local-free-blocks]
prefill: {tp_size: 2, max_total_tokens: 1024, max_running_requests: 1, disable_overlap_schedule: true}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1}
faults:
- kind: delay_write
  when: {point: prefill.inflight, request: 0}
  part: metadata
  request: 0
  by_ms: 525
