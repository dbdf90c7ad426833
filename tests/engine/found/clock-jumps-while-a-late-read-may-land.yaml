version: 1
description: Decode's clock jumps just after a read has timed out, and the read lands in recomputed pages
model: toy
page_size: 4
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
transfer: {mode: pull, kv_load_failure_policy: recompute}
workload:
  script:
  - {input_tokens: 1, output_tokens: 12}
faults:
- {kind: timeout_write, request: 0, by_ms: 110}
- {kind: clock_skew, role: decode, when: {point: lease_read_failed, request: 0}, by_ms: 600}
