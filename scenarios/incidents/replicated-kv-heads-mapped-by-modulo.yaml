version: 1
description: Ranks that share a KV head are sent the wrong one
source: https://github.com/sgl-project/sglang/pull/30997
model: toy-gqa
patches: [replicated-kv-heads-mapped-by-modulo]
decode: {tp_size: 4}
