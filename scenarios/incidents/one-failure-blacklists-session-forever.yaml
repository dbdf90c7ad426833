version: 1
description: One failed write fails every later request to that decode rank
source: https://github.com/sgl-project/sglang/pull/25287
model: toy
patches: [one-failure-blacklists-session-forever]
