version: 1
description: Decode ranks look for the metadata after the vote, each by itself
source: https://github.com/sgl-project/sglang/pull/26394
model: toy
patches: [metadata-ready-checked-after-consensus]
decode: {tp_size: 2}
