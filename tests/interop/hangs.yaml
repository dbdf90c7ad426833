# Runs on the real engines whose cause is known, and what triage should make of their output.
# `category` follows from the cause, and `suspects` are the places that it would be right to name.
# `is_silent` marks a cause of which the engine says nothing; the benchmark counts it as a miss.
# A run without a category is healthy, and so is an overloaded one.
#
# keys: a scenario's, on top of the toy model.   undo: a fix of ../shared's that is taken out.
# edit: a file of SGLang's, a function in it, and a statement that is planted at its start.
sglang:
  oversized prompt:
    scenario: sglang-oversized-prompt
    category: admission_deadlock
    suspects: [decode]
  denied session:
    scenario: sglang-denied-session
    category: transfer_failure
    suspects: [prefill]
  stale routes:
    scenario: sglang-stale-routes
    category: transfer_failure
    suspects: [decode]
  late write:
    scenario: sglang-late-write
    category: transfer_failure
    suspects: [prefill, decode]
  prompt too long for prefill:
    category: transfer_failure
    suspects: [prefill]
    keys:
      patches: [router-leaves-other-leg]
      prefill: {max_total_tokens: 64}
      workload: {script: [{input_tokens: 100, output_tokens: 4}]}
  late destinations:
    category: leak
    suspects: [prefill]
    is_silent: true
    keys:
      workload: {script: [{input_tokens: 10, output_tokens: 4}]}
      faults: [{kind: abort, request: 0, when: {point: prefill.bootstrap, request: 0}}]
  one rank's write fails:
    category: transfer_failure
    suspects: [TP1, prefill]
    keys:
      prefill: {tp_size: 2}
      decode: {tp_size: 2}
      workload: &two
        script:
          - {input_tokens: 10, output_tokens: 4}
          - {at_s: 5, input_tokens: 12, output_tokens: 4}
      faults: [{kind: fail_write, request: 0, rank: 1}]
  prefill is killed:
    category: peer_died
    suspects: [prefill]
    keys:
      patches: [router-leaves-other-leg]
      workload: *two
      faults: [{kind: crash, role: prefill, when: {point: prefill.forward, request: 1}}]
  one rank raises:
    category: crash
    suspects: [TP1]
    edit: [&decode srt/disaggregation/decode.py, move_transferred_with_outcomes, "if self.queue and self.tp_rank: {}[0]"]
    keys: &wide {decode: {tp_size: 2}, workload: *two}
  a page is lost:
    category: leak
    suspects: [decode]
    edit: [*decode, _pre_alloc, self.token_to_kv_pool_allocator.alloc(1)]
    keys: {workload: *two}
  one rank skips a vote:
    category: collective_mismatch
    suspects: [TP1]
    edit: [*decode, move_transferred_with_outcomes, "if self.queue and self.tp_rank: return [], []"]
    keys: *wide
  one rank waits for a lock:
    category: blocked_peer
    suspects: [TP1]
    edit:
      - srt/disaggregation/common/conn.py
      - _setup_bootstrap_infos
      - "if self.kv_mgr.attn_tp_rank: threading.Event().wait()"
    keys: *wide
  no deadline for KV:
    category: transfer_failure
    suspects: [prefill, decode]
    undo: decode-waits-forever-for-kv
    keys:
      patches: [router-leaves-other-leg]
      workload: {script: [{input_tokens: 10, output_tokens: 4}]}
      faults: [{kind: crash, role: prefill, when: {point: prefill.forward}, restart_after_ms: 1000}]
  a ban for good:
    category: transfer_failure
    suspects: [prefill]
    undo: one-failed-write-bans-decode-for-good
    keys:
      workload:
        script:
          - {input_tokens: 10, output_tokens: 4}
          - {at_s: 100, input_tokens: 10, output_tokens: 4}
      faults: [{kind: fail_write, request: 0}]
  a NIXL sender raises:
    category: transfer_failure
    suspects: [prefill]
    edit: [srt/disaggregation/nixl/conn.py, send_aux, raise RuntimeError('planted')]
    keys:
      prefill: {engine_args: {disaggregation_transfer_backend: nixl}}
      workload: *two
  a stage raises:
    category: crash
    suspects: [PP1]
    edit: [&prefill srt/disaggregation/prefill.py, finalize_bootstrap, assert not self.pp_rank]
    keys: {prefill: {pp_size: 2}, workload: *two}
  a request slot is lost:
    category: leak
    suspects: [prefill]
    edit: [*prefill, finalize_bootstrap, self.scheduler.req_to_token_pool.free_slots.pop()]
    keys: {workload: *two}
  one of four skips a vote:
    category: collective_mismatch
    suspects: [TP2]
    edit: [*prefill, move_bootstrapped, "if len(self.queue) and self.tp_rank == 2: return []"]
    keys: {prefill: {tp_size: 4}, workload: *two}
  one DP rank waits for a lock:
    category: blocked_peer
    suspects: [DP1]
    edit:
      - srt/disaggregation/common/conn.py
      - _setup_bootstrap_infos
      - "if self.kv_mgr.attn_dp_rank: threading.Event().wait()"
    keys: {decode: &groups {tp_size: 2, dp_size: 2, enable_dp_attention: true}, workload: *two}
  a retracted request never resumes:
    category: admission_deadlock
    suspects: [decode]
    edit: [*decode, move_resumed, "return []"]
    keys:
      decode: &small {max_total_tokens: 100, num_reserved_decode_tokens: 4}
      workload: &outgrowing
        script:
          - {input_tokens: 20, output_tokens: 50}
          - {input_tokens: 12, output_tokens: 50}
  light load:
    keys: {workload: &light {requests: 12, rate_per_s: 1, input_tokens: 20, output_tokens: 8}}
  two ranks a side:
    keys: {prefill: {tp_size: 2}, decode: {tp_size: 2}, workload: *light}
  two replicas a side:
    keys: {prefill: {replicas: 2}, decode: {replicas: 2}, workload: *light}
  a cancellation:
    keys:
      workload: *light
      faults: &cancellation [{kind: abort, request: 3, when: {point: decode.running, request: 3}}]
  retractions:
    keys: {decode: *small, workload: *outgrowing}
  DP attention and a pipeline:
    keys:
      prefill: {pp_size: 2}
      decode: *groups
      workload: {requests: 20, rate_per_s: 0.25, input_tokens: 20, output_tokens: 8}
  slow transfers:
    keys:
      workload: {requests: 8, rate_per_s: 0.1, input_tokens: 20, output_tokens: 8}
      faults: [{kind: delay_write, request: 7, by_ms: 20000}]
  overloaded:
    category: overload
    suspects: [decode]
    keys:
      decode: {max_total_tokens: 64, num_reserved_decode_tokens: 4}
      timing: {decode_ms: 400}
      workload: &heavy {requests: 50, rate_per_s: 2, input_tokens: 20, output_tokens: 8}

vllm:
  lease outrun:
    scenario: vllm-lease-outrun
    category: transfer_failure
    suspects: [prefill, decode]
  stranded notification:
    category: transfer_failure
    suspects: [prefill, decode]
    keys:
      page_size: 4
      decode: {max_total_tokens: 8}
      workload: {script: [{input_tokens: 12, output_tokens: 1}]}
  a read fails:
    category: transfer_failure
    suspects: [decode]
    keys: {page_size: 4, workload: *two, faults: [{kind: fail_write, request: 0}]}
  a failed handshake is never reported:
    category: transfer_failure
    suspects: [decode]
    undo: failed-handshake-parks-request-forever
    keys: {page_size: 4, workload: *two, faults: [{kind: fail_lookup}]}
  an idle engine frees nothing:
    category: leak
    suspects: [prefill]
    undo: idle-engine-never-frees-sent-blocks
    keys:
      page_size: 4
      workload: {script: [{input_tokens: 12, output_tokens: 4}]}
      faults: [{kind: delay_write, request: 0, by_ms: 1000}]
  light load:
    keys: {page_size: 4, workload: *light}
  a cancellation:
    keys: {page_size: 4, workload: *light, faults: *cancellation}
  preemptions:
    keys: {page_size: 4, decode: {max_total_tokens: 100}, workload: *outgrowing}
  overloaded:
    category: overload
    suspects: [decode]
    keys: {page_size: 4, decode: {max_total_tokens: 64}, timing: {decode_ms: 400}, workload: *heavy}
