version: 1
description: A retracted request resumes on whatever its new state slot holds
source: https://github.com/sgl-project/sglang/pull/35957
model: toy-swa-hybrid
patches: [state-lost-on-retraction]
