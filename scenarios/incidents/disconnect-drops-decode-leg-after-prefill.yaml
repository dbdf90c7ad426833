version: 1
description: After a disconnect, nobody collects the KV that prefill has pinned
source: https://github.com/ai-dynamo/dynamo/pull/13855
model: toy
patches: [disconnect-drops-decode-leg-after-prefill]
