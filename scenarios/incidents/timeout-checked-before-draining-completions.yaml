version: 1
description: A late poll times out a transfer that had finished
source: https://github.com/sgl-project/sglang/pull/32267
model: toy
patches: [timeout-checked-before-draining-completions]
