version: 1
description: Every pipeline stage sends before it receives
source: https://github.com/sgl-project/sglang/pull/30844
model: toy
patches: [pp-ring-all-stages-send-first]
prefill: {pp_size: 2}
