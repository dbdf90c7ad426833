version: 1
description: DeepSeek-V3 on two H200 nodes, with DP attention on decode.
model: deepseek-v3
hardware: h200-sxm
page_size: 64
prefill: {tp_size: 8}
decode: {tp_size: 8, dp_size: 8, enable_dp_attention: true}
workload: {requests: 100, rate_per_s: 4, input_tokens: 2048, output_tokens: 128}
