version: 1
description: H4, an abort goes unseen while every prealloc entry is ready
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/decode.py
model: toy
patches: [h4-abort-unseen-in-ready-prealloc]
