version: 1
description: Decode frees an aborted request's pages while a read into them is under way
source: https://github.com/vllm-project/vllm/pull/32255
model: toy
transfer: {mode: pull}
patches: [abort-frees-pages-under-running-read]
