version: 1
description: What sglang-h1 found, for `pdsim confirm`
model: toy
scheduler: sglang-base
patches: [decode-frees-pages-under-inflight-write]
prefill: {replicas: 2, max_total_tokens: 1024, chunked_prefill_size: 8}
decode: {max_total_tokens: 16, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 9, output_tokens: 4, samples: 2}
  - {input_tokens: 5, output_tokens: 1}
faults:
- kind: delay_write
  when: {point: prefill.inflight, request: 1}
  request: 1
  by_ms: 110
- kind: abort
  when: {point: prefill.write, request: 1}
  request: 1
