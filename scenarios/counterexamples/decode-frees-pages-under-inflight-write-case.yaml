version: 1
description: What the search found for this incident; it also fails on real processes
source: https://github.com/sgl-project/sglang/pull/35049
seed: 1
model: toy
patches: [decode-frees-pages-under-inflight-write]
prefill: {max_total_tokens: 1024, chunked_prefill_size: 4}
decode: {max_total_tokens: 13, num_reserved_decode_tokens: 2}
link: {socket_buffer_messages: 1}
timing: {prefill_ms: 150, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 9, output_tokens: 1, reject_first_token: true}
  - {input_tokens: 1, output_tokens: 2, samples: 2}
faults:
- {kind: delay_write, request: 0, by_ms: 1561}
- kind: pause
  when: {point: decode.running, request: 1}
  role: decode
  for_ms: 1100
