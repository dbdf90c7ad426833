version: 1
description: H1, a late write lands in pages that decode has reused
source: https://github.com/sgl-project/sglang/pull/35049
model: toy
patches: [decode-frees-pages-under-inflight-write]
