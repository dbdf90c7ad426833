version: 1
kind: allreduce
description: A false alarm; the poll tests 32-bit words, so the fp32 fill is the right one
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
# The suggested change causes wrong sums: see lamport-16-bit-fill.
dtype: bf16
fill: word
poll: word
inputs: signed-zeros
