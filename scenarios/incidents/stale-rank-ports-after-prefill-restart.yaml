version: 1
description: Decode keeps sending to the ports of prefill's previous life
source: https://github.com/sgl-project/sglang/pull/36029
model: toy
patches: [stale-rank-ports-after-prefill-restart]
