version: 1
description: Pending transfers leave the last running request no page
source: https://github.com/sgl-project/sglang/pull/14948
model: toy
patches: [preallocation-starves-last-running-request]
