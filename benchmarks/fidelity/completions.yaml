# What each published row's `setup` and `assumed` say, and its `scenario` does not. These keys are
# laid over that scenario. The engine comes from the row's own `engine`.
.anchors:
  full-batch: &full-batch {model: deepseek-v3, page_size: 64, cost_scale: {prefill: 0.001}}
  free-prefill: &free-prefill
    {enable_dp_attention: true, max_prefill_tokens: 65536, disable_radix_cache: true}
  one-batch: &one-batch
    {enable_dp_attention: true, num_reserved_decode_tokens: 64, mem_fraction_static: 0.92}
  near-1k: &near-1k {distribution: uniform, min: 820, max: 1024}

trtllm-qwen235b-h200-dp8-1000-1000:
  decode: {ep_size: 8}
trtllm-70b-b200-fp4-1000-1000:
  model: llama-3.1-70b
  quantization: fp4
  kv_cache_dtype: fp8
  hardware: b200
  page_size: 64
  colocated: true
  decode: {mem_fraction_static: 0.92}
  workload: {requests: 3000, max_concurrency: 3000, input_tokens: 1000, output_tokens: 1000}
lmsys-v3-h100-prefill-ep32:
  prefill: {ep_size: 32, ep_num_redundant_experts: 32, enable_two_batch_overlap: true}
  decode: {ep_size: 32}
lmsys-v3-h100-decode-ep72:
  decode: {ep_size: 72, ep_num_redundant_experts: 32, enable_two_batch_overlap: true}
deepseek-v3-h800-decode-ep144:
  hardware: h800
  decode: {ep_size: 144, ep_num_redundant_experts: 32, enable_two_batch_overlap: true}
deepseek-v3-h800-profile-ep128:
  hardware: h800
  # The row says that it probably has MTP. DeepSeek reports 85 to 90% of second tokens accepted.
  speculative: {num_draft_tokens: 2, accept_length: 1.85}
  decode: {ep_size: 128, enable_two_batch_overlap: true}
lmsys-v3-h200-decode-64k:
  decode: {ep_size: 16}
lmsys-v3-h200-decode-64k-mtp:
  <<: *full-batch
  hardware: h200-sxm
  speculative: {num_draft_tokens: 4, accept_length: 2.44}
  prefill: {<<: *free-prefill, tp_size: 16, dp_size: 16, chunked_prefill_size: 1048576}
  decode: {<<: *one-batch, tp_size: 16, dp_size: 16, ep_size: 16, disable_overlap_schedule: true}
  workload: {requests: 32, max_concurrency: 32, input_tokens: 67456, output_tokens: 256}
lmsys-v3-gb200-decode-ep48:
  <<: *full-batch
  hardware: gb200
  quantization: fp4
  kv_cache_dtype: fp8
  prefill: {<<: *free-prefill, tp_size: 48, dp_size: 48, chunked_prefill_size: 3145728}
  decode:
    <<: *one-batch
    tp_size: 48
    dp_size: 48
    ep_size: 48
    ep_num_redundant_experts: 32
    enable_single_batch_overlap: true
    max_running_requests: 67584
  workload: {requests: 67584, max_concurrency: 67584, input_tokens: 2000, output_tokens: 64}
ant-r1-h20-decode-ep16-mtp:
  <<: *full-batch
  hardware: h20
  kv_cache_dtype: fp8
  speculative: {num_draft_tokens: 2, accept_length: 1.85}
  prefill: {<<: *free-prefill, tp_size: 16, dp_size: 16, chunked_prefill_size: 1048576}
  decode: {<<: *one-batch, tp_size: 16, dp_size: 16, ep_size: 16, enable_single_batch_overlap: true}
  workload: {requests: 512, max_concurrency: 512, input_tokens: 4096, output_tokens: 1536}
aic-r1-h200-sglang-1p1d-dep8-c64:
  decode: {ep_size: 8}
aic-r1-h200-sglang-1p1d-dep8-c64-ttft:
  decode: {ep_size: 8}
aic-r1-h200-trtllm-1p9d-tep8-c144:
  prefill: {ep_size: 8}
  decode: {ep_size: 8}
aic-r1-h200-trtllm-2p5d-tep8-c160:
  prefill: {ep_size: 8}
  decode: {ep_size: 8}
aic-r1-h200-trtllm-3p1d-dep8-c512:
  prefill: {ep_size: 8}
  decode: {ep_size: 8}
aic-r1-gb200-sglang-2p1d-ep32-c2048:
  model: deepseek-v3
  hardware: gb200
  kv_cache_dtype: fp8
  page_size: 64
  prefill:
    replicas: 2
    tp_size: 8
    dp_size: 8
    ep_size: 8
    enable_dp_attention: true
    chunked_prefill_size: 65536
    disable_radix_cache: true
  decode: {tp_size: 32, dp_size: 32, ep_size: 32, enable_dp_attention: true}
  workload: {requests: 4096, max_concurrency: 2048, input_tokens: *near-1k, output_tokens: *near-1k}
aic-70b-b200-vllm-tp4-c64:
  model: llama-3.1-70b
  quantization: fp8
  kv_cache_dtype: fp8
  hardware: b200
  page_size: 16
  colocated: true
  prefill: {disable_radix_cache: true}
  decode: {tp_size: 4}
  workload: {requests: 640, max_concurrency: 64, input_tokens: *near-1k, output_tokens: *near-1k}
dstack-gptoss-h200-1p3d-c32:
  model: gpt-oss-120b
  hardware: h200-sxm
  prefill: {tp_size: 2}
  decode: {replicas: 3, tp_size: 2}
  workload: {requests: 500, max_concurrency: 32, input_tokens: 2048, output_tokens: 725}
