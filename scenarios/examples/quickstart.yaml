version: 1
description: Llama-3.1-8B on one prefill and one decode H100, under Poisson load.
model: llama-3.1-8b
hardware: h100-sxm
workload: {requests: 1000, rate_per_s: 8, input_tokens: 1024, output_tokens: 256}
