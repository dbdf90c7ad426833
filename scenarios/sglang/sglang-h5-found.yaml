version: 1
description: What sglang-h5 found, for `pdsim confirm`
model: toy
scheduler: sglang-base
patches: [metadata-slot-leak-on-waiting-queue-abort]
prefill: {max_total_tokens: 1024, max_running_requests: 1}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1, samples: 2}
faults:
- kind: abort
  when: {point: prefill.waiting, request: 0}
  request: 0
