version: 1
description: Decode allocates for rooms that prefill gave up while they queued
source: https://github.com/smg-project/smg/pull/2466
model: toy
patches: [bootstrap-deadline-races-decode-queue]
