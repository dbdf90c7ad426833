# As released, with no `kernels` and no `engine`. Never edit this.
version: 1
name: h100-sxm
origin: datasheet
description: NVIDIA H100 SXM 80 GB. Peaks are the datasheet's; all-reduce is fitted to a DGX H100.
memory_gb: 85.5
memory_gb_per_s: 3350
bf16_tflops: 989
fp8_tflops: 1979
compute_capability: [9, 0]
multicast: true
host_copy_gb_per_s: 50
# From scripts/fit_all_reduce.py, on NCCL timings published by microsoft/vidur (MIT licence).
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 294}
- {ranks: 4, latency_us: 24.4, gb_per_s: 230}
- {ranks: 8, latency_us: 35.0, gb_per_s: 209}
