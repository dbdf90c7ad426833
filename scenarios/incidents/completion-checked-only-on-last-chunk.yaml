version: 1
description: Decode counts a transfer's chunks only when the last one's notice comes
source: https://github.com/sgl-project/sglang/pull/37697
model: toy
patches: [completion-checked-only-on-last-chunk]
prefill: {tp_size: 2}
