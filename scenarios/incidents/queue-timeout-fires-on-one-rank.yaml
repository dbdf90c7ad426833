version: 1
description: Each rank expires queued requests by its own clock
source: https://github.com/sgl-project/sglang/pull/37143
model: toy
patches: [queue-timeout-fires-on-one-rank]
prefill: {tp_size: 2}
decode: {tp_size: 2}
