version: 1
description: Prefill sends one token of a prompt that it turned down
source: https://github.com/sgl-project/sglang/issues/30233
model: toy
patches: [rejected-prompt-stub-transferred-as-success]
