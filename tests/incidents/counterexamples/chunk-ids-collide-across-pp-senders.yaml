version: 1
source: https://github.com/sgl-project/sglang/pull/15027
model: toy
patches: [chunk-ids-collide-across-pp-senders]
prefill: {pp_size: 2, max_total_tokens: 1024, chunked_prefill_size: 12}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 4, output_tokens: 2}
  - {input_tokens: 9, output_tokens: 1}
faults:
- {kind: delay_write, request: 0, by_ms: 471}
