version: 1
description: Decode drafts from a hidden state that prefill never sent
source: https://github.com/sgl-project/sglang/pull/7242
model: toy
speculative: {}
patches: [hidden-state-not-transferred]
