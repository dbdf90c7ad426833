version: 1
description: H6, a failed route lookup is overwritten, and decode dies
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/mooncake/conn.py
model: toy
patches: [h6-failed-lookup-lifted-to-ready]
