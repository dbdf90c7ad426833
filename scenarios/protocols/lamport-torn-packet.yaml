version: 1
kind: allreduce
description: A poll of the first word alone accepts a packet that has half arrived
source: https://github.com/flashinfer-ai/flashinfer/pull/3385
algorithm: lamport-two-shot
poll: first-word
repair: {poll: word}
