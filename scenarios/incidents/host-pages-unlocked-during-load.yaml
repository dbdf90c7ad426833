version: 1
description: Host pages are evicted while a load has yet to read them
source: https://github.com/sgl-project/sglang/pull/26728
model: toy
prefill: {enable_hierarchical_cache: true}
patches: [host-pages-unlocked-during-load]
