version: 1
description: H3, a prompt passes decode's intake but can never be admitted
source: https://github.com/sgl-project/sglang/blob/v0.5.3.post1/python/sglang/srt/disaggregation/decode.py
model: toy
patches: [h3-intake-ignores-decode-reserve]
