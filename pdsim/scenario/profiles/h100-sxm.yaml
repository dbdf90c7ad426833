version: 1
name: h100-sxm
origin: datasheet
description: NVIDIA H100 SXM 80 GB. Peaks are the datasheet's; kernels are fitted to public timings.
memory_gb: 85.5
memory_gb_per_s: 3350
bf16_tflops: 989
fp8_tflops: 1979
compute_capability: [9, 0]
multicast: true
host_copy_gb_per_s: 50
# From scripts/fit_kernels.py.
efficiency: {matmul: 0.79, attention: 0.48, memory: 0.86, kv_memory: 0.875}
kernels: {fp8: 0.68, fp8_kv: 0.78, decode_attention: 1.2, fp8_decode_attention: 1.4}
overhead: {layer_us: 0}
engine: sglang
# NCCL is from scripts/fit_all_reduce.py, on timings published by microsoft/vidur (MIT licence).
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 294}
- {ranks: 4, latency_us: 24.4, gb_per_s: 230}
- {ranks: 8, latency_us: 35.0, gb_per_s: 209}
- {ranks: 2, latency_us: 2.7, gb_per_s: 270, algorithm: custom}
- {ranks: 4, latency_us: 3.2, gb_per_s: 165, algorithm: custom}
- {ranks: 8, latency_us: 4.5, gb_per_s: 134, algorithm: custom}
all_to_all: {latency_us: 13, gb_per_s: 320}
