version: 1
kind: allreduce
description: A fill of 16-bit sentinels looks like data to a poll of words
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
fill: element
repair: {fill: word}
