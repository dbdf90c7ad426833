version: 1
name: h800
origin: datasheet
description: NVIDIA H800 80 GB, an H100 with 400 GB/s of NVLink. Its kernels are the H100's.
memory_gb: 85.5
memory_gb_per_s: 3352
bf16_tflops: 989
fp8_tflops: 1979
compute_capability: [9, 0]
multicast: true
host_copy_gb_per_s: 50
efficiency: {matmul: 0.79, attention: 0.48, memory: 0.86, kv_memory: 0.875}
kernels: {fp8: 0.68, fp8_kv: 0.78, decode_attention: 1.2, fp8_decode_attention: 1.4}
overhead: {layer_us: 0}
engine: sglang
# The H100's, at the 155 GB/s that DeepEP reaches here over the 320 that it reaches there.
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 142}
- {ranks: 4, latency_us: 24.4, gb_per_s: 111}
- {ranks: 8, latency_us: 35.0, gb_per_s: 101}
- {ranks: 2, latency_us: 2.7, gb_per_s: 131, algorithm: custom}
- {ranks: 4, latency_us: 3.2, gb_per_s: 80, algorithm: custom}
- {ranks: 8, latency_us: 4.5, gb_per_s: 65, algorithm: custom}
all_to_all: {latency_us: 13, gb_per_s: 155}
