version: 1
description: Pipeline stages poll again when they apply an agreed verdict
source: https://github.com/sgl-project/sglang/pull/31869
model: toy
patches: [pp-repoll-after-consensus]
prefill: {pp_size: 2}
