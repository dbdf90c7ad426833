version: 1
description: A retracted request comes back without its draft model's KV
source: https://github.com/sgl-project/sglang/pull/34801
model: toy
speculative: {}
patches: [draft-kv-lost-on-retraction]
