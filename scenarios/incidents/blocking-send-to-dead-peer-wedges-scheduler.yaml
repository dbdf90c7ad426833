version: 1
description: A send to a dead prefill blocks decode's scheduler for good
source: https://github.com/sgl-project/sglang/pull/31144
model: toy
patches: [blocking-send-to-dead-peer-wedges-scheduler]
decode: {tp_size: 2, dp_size: 2, enable_dp_attention: true}
