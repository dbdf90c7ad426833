version: 1
description: A request is aborted during its load from the host tier, whose pages stay locked
source: https://github.com/sgl-project/sglang/pull/37103
model: toy
prefill: {enable_hierarchical_cache: true}
patches: [abort-leaves-host-load-locked]
