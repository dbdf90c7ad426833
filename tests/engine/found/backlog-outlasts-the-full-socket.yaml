version: 1
description: A request's messages wait behind a backlog that began before it came
model: toy
page_size: 64
prefill: {max_total_tokens: 1024, chunked_prefill_size: 64, enable_hierarchical_cache: true, hicache_ratio: 1}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 1}
timing: {prefill_ms: 150, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 0.25, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 73, output_tokens: 1}
  - {input_tokens: 67, output_tokens: 1, prefix: 1}
  - {at_s: 0.63, input_tokens: 1, output_tokens: 1, prefix: 2}
  - {input_tokens: 600, output_tokens: 1, prefix: 1}
