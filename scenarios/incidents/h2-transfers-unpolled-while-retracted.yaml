version: 1
description: H2, a retracted request waits for transfers that are not polled
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/decode.py
model: toy
patches: [h2-transfers-unpolled-while-retracted]
