version: 1
description: All samples of a request get the same room
source: https://github.com/sgl-project/sglang/pull/26486
model: toy
patches: [parallel-samples-share-one-room]
