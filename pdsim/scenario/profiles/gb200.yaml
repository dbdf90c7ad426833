version: 1
name: gb200
origin: datasheet
description: NVIDIA GB200 NVL72, 4 GPUs a node and 72 on one NVLink domain. Fitted like b200.
memory_gb: 198.7
memory_gb_per_s: 8000
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 10000
compute_capability: [10, 0]
multicast: true
host_copy_gb_per_s: 50
gpus_per_node: 4
gpus_per_domain: 72
# From scripts/fit_kernels.py.
efficiency: {matmul: 0.66, attention: 0.43, memory: 0.83, kv_memory: 0.92}
kernels: {latency_us: 2.5, fp8_kv: 0.87, fp8: 0.76, fp4: 0.55,
  decode_attention: 1.2, fp8_decode_attention: 2.3}
overhead: {layer_us: 0}
engine: sglang
all_reduce:
- {ranks: 2, latency_us: 12.5, gb_per_s: 456}
- {ranks: 4, latency_us: 18.0, gb_per_s: 334}
- {ranks: 8, latency_us: 29.8, gb_per_s: 314}
- {ranks: 16, latency_us: 47.6, gb_per_s: 314}
- {ranks: 2, latency_us: 4.2, gb_per_s: 497, algorithm: custom}
- {ranks: 4, latency_us: 4.7, gb_per_s: 210, algorithm: custom}
- {ranks: 8, latency_us: 6.3, gb_per_s: 239, algorithm: custom}  # the B200's
all_to_all: {latency_us: 17, gb_per_s: 730}
