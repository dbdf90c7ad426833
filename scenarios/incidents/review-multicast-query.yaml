version: 1
kind: allreduce
description: An exception at construction, not a hang, when multicast is queried though disabled
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
calls: [1]
multicast_support: false
multicast_query: always
repair: {multicast_query: when-enabled}
