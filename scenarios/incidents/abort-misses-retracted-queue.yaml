version: 1
description: An abort does not find a retracted request
source: https://github.com/sgl-project/sglang/pull/18705
model: toy
patches: [abort-misses-retracted-queue]
