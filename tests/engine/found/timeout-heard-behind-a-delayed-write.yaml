version: 1
description: A write's timeout is heard late, and the next request waits for its row
model: toy-swa-hybrid
prefill: {max_total_tokens: 1024, max_running_requests: 1, enable_hierarchical_cache: true, hicache_ratio: 4}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0, enable_radix_cache: true}
link: {bandwidth_gb_per_s: 2.8e-05}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 0.25, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1, prefix: 1}
  - {at_s: 2.713, input_tokens: 1, output_tokens: 1, prefix: 2}
faults:
- {kind: delay_write, request: 0, by_ms: 2369}
- {kind: timeout_write, part: metadata, request: 0, by_ms: 135}
transfer: {lease_s: 2}
speculative: {accept_length: 1}
lora: {max_loras_per_batch: 1}
priority: {}
