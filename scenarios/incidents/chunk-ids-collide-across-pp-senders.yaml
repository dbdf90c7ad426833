version: 1
description: One pipeline stage's chunks are counted for all stages
source: https://github.com/sgl-project/sglang/pull/15027
model: toy
patches: [chunk-ids-collide-across-pp-senders]
prefill: {pp_size: 2}
