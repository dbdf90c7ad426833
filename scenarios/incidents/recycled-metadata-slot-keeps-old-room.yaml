version: 1
description: A reused metadata slot still names its last room
source: https://github.com/sgl-project/sglang/pull/27374
model: toy
patches: [recycled-metadata-slot-keeps-old-room]
