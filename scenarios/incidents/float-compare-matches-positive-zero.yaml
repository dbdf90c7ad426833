version: 1
kind: allreduce
description: A float comparison with -0.0 also matches an input of +0.0
source: https://github.com/flashinfer-ai/flashinfer/pull/1136
dtype: fp16
calls: [1]
fill: element
poll: element
inputs: positive-zeros
compare: float
repair: {compare: bits}
