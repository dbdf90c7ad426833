version: 1
description: Admission counts on cached window pages that allocation never evicts
source: https://github.com/sgl-project/sglang/pull/29662
model: toy-swa
patches: [window-pages-counted-but-not-evicted]
