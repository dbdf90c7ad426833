version: 1
description: A prefix is loaded from the host tier without its draft KV
source: https://github.com/sgl-project/sglang/pull/21125
model: toy
speculative: {}
prefill: {enable_hierarchical_cache: true}
patches: [draft-kv-missing-from-host-tier]
