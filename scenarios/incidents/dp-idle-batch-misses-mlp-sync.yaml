version: 1
description: An idle DP rank dies just before the token-count exchange
source: https://github.com/sgl-project/sglang/pull/25404
model: toy
patches: [dp-idle-batch-misses-mlp-sync]
decode: {tp_size: 2, dp_size: 2, enable_dp_attention: true}
