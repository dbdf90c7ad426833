version: 1
seed: 1
model: toy-swa-hybrid
colocated: true
prefill: {chunked_prefill_size: 2, enable_mixed_chunk: false, enable_hierarchical_cache: true}
decode: {max_total_tokens: 11, num_reserved_decode_tokens: 0}
link: {socket_buffer_messages: 1}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 4, output_tokens: 3}
  - {input_tokens: 7, output_tokens: 1, priority: 2}
speculative: {accept_length: 1}
lora: {}
priority: {}
