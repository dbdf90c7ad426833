# A pdsim scenario. Every key has a default, so any line may go.
# Run it with `pdsim run FILE`; try a change with `--set decode.tp_size=2`.
version: 1
model: llama-3.1-8b            # a name from `pdsim list`, or a Hugging Face config.json or folder
hardware: h100-sxm             # a name from `pdsim list`, or a profile from `pdsim calibrate`
page_size: 1                   # tokens in a KV page

prefill:
  replicas: 1
  tp_size: 1                   # also pp_size, dp_size and enable_dp_attention
  chunked_prefill_size: 8192   # the most prompt tokens in one batch; -1 never cuts a prompt
  max_total_tokens: null       # the KV pool; null takes the memory that the weights leave

decode:
  replicas: 1
  tp_size: 1
  max_total_tokens: null
  num_reserved_decode_tokens: 512   # room kept for each admitted request to grow

router:
  policy: round_robin          # or random, power_of_two, cache_aware

link:
  bandwidth_gb_per_s: 50       # per GPU, in gigabytes: a 400 Gbit/s NIC gives 50
  latency_us: 10

workload:
  requests: 1000
  rate_per_s: 8                # Poisson; or max_concurrency: 64 for a closed loop
  input_tokens: 1024           # or {distribution: lognormal, mean: 1024, std: 500}
  output_tokens: 256
# To replay a trace, replace the workload with this; the format is found from the content.
# workload: {trace: conversation.jsonl, start_s: 0, end_s: 600, speedup: 2}

faults: []
# faults:
# - {kind: crash, role: prefill, at_s: 30, restart_after_ms: 5000}

patches: []                    # bundled names, or file.py:Name. A patch is code, and it is run.
