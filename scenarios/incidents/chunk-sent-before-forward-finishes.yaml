version: 1
description: A chunk is sent while its forward pass is still running
source: https://github.com/sgl-project/sglang/pull/31368
model: toy
patches: [chunk-sent-before-forward-finishes]
