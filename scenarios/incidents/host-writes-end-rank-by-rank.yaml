version: 1
description: A rank whose host writes have ended skips the vote that the others wait in
source: https://github.com/sgl-project/sglang/issues/26921
model: toy
prefill: {tp_size: 2, enable_hierarchical_cache: true}
patches: [host-writes-end-rank-by-rank]
