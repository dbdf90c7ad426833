version: 1
description: A write to the host tier goes ahead though the host had no room
source: https://github.com/sgl-project/sglang/pull/27108
model: toy
prefill: {enable_hierarchical_cache: true}
patches: [full-host-pool-taken-for-a-backup]
