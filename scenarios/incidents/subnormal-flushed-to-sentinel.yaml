version: 1
kind: allreduce
description: Under fast-math, a float test takes a negative subnormal for the sentinel
source: https://github.com/flashinfer-ai/flashinfer/pull/3304
calls: [1]
inputs: subnormals
compare: signbit  # equal to zero, with the sign bit set
fast_math: true
repair: {compare: bits}
