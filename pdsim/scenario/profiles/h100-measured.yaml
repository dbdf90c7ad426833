# Written by `pdsim calibrate`. To edit it by hand, remove the checksum.
checksum: crc32:dada0f0b
version: 1
name: h100-sxm-llama-3.1-8b
origin: measured
description: NVIDIA H100 80GB HBM3, calibrated for llama-3.1-8b from pdsim's executor.
memory_gb: 85.0
memory_gb_per_s: 3350.0
bf16_tflops: 989.0
fp8_tflops: 1979.0
compute_capability: [9, 0]
multicast: true
gpus_per_node: 8
host_copy_gb_per_s: 30.82
efficiency: {matmul: 0.7183, attention: 0.4688, memory: 0.7837, kv_memory: 0.8673}
overhead: {layer_us: 15.24, tick_us: 122.6, control_us: 100, request_us: 1.585, launch_us: 1005.0, launch_request_us: 3.749,
  launch_token_us: 0.8732, turn_us: 952.6}
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 294.0, algorithm: nccl}
- {ranks: 4, latency_us: 24.4, gb_per_s: 230.0, algorithm: nccl}
- {ranks: 8, latency_us: 35.0, gb_per_s: 209.0, algorithm: nccl}
tiles:
  tokens: 128
  attention_queries: 495.3
  factors: [1.048, 0.9722, 0.9829, 0.9144, 0.9413, 0.9488, 1.07, 0.9414, 1.054, 1.016, 1.1, 1.024, 1.121,
    1.06, 1.042, 0.9919]
throttle: {slowdown: 0.07096, window_ms: 100}
transports:
  symm-mem: {latency_us: 365.5, write_us: 1357.0, piece_us: 0.4509, bandwidth_gb_per_s: 1344.0, card_wait_us: 1244.0,
    card_us: 618.4, card_us_per_gb: 661.1}
  mooncake-intra: {latency_us: 197.8, write_us: 961.7, piece_us: 5.755, bandwidth_gb_per_s: 1513.0, card_wait_us: 1396.0,
    card_us: 782.6, card_us_per_gb: 1225.0}
calibration:
  source: pdsim's executor
  backend: gpu
  date: '2026-12-25'
  software: torch 2.11.0
  device: NVIDIA H100 80GB HBM3
  model: llama-3.1-8b
  model_shape: 32 layers of 4096, MLP 14336, 32/8 heads of 128, vocabulary 128256, 2-byte weights, 2-byte
    KV
  tp_size: 1
  reach: {prefill_tokens: 8192, prefill_context: 17408, decode_batch_size: 256, decode_context: 131072}
  residuals:
    prefill: {points: 34, median_percent: 3.855, worst_percent: 10.38}
    decode: {points: 38, median_percent: 0.979, worst_percent: 3.554}
    launch: {points: 35, median_percent: 9.935, worst_percent: 24.57}
    symm-mem: {points: 8, median_percent: 1.293, worst_percent: 2.101}
    mooncake-intra: {points: 8, median_percent: 3.75, worst_percent: 9.544}
