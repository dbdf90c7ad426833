version: 1
kind: allreduce
description: A poll of the first word alone accepts a packet that has half arrived
source: https://github.com/flashinfer-ai/flashinfer/pull/3385
repair: {poll: word}
algorithm: lamport-two-shot
poll: first-word
schedule:
- {actor: rank 0 host, does: enter rendezvous}
- {actor: rank 1 host, does: enter rendezvous}
- {actor: rank 0 host, does: leave rendezvous}
- {actor: rank 0 host, does: launch fill}
- {actor: rank 0, does: start fill}
- {actor: rank 0, does: fill}
- {actor: rank 0, does: finish fill}
- {actor: rank 0 host, does: device sync}
- {actor: rank 0 host, does: enter host barrier}
- {actor: rank 1 host, does: leave rendezvous}
- {actor: rank 1 host, does: launch fill}
- {actor: rank 1, does: start fill}
- {actor: rank 1, does: fill}
- {actor: rank 1, does: finish fill}
- {actor: rank 1 host, does: device sync}
- {actor: rank 1 host, does: enter host barrier}
- {actor: rank 0 host, does: leave host barrier}
- {actor: rank 0 host, does: launch call 0 to call 3}
- {actor: rank 0, does: start call 0}
- {actor: rank 0, does: 'call 0: push to rank 0, buffer 0'}
- {actor: rank 0, does: 'call 0: poll buffer 0, slot 0'}
- {actor: rank 1 host, does: leave host barrier}
- {actor: rank 1 host, does: launch call 0 to call 3}
- {actor: rank 1, does: start call 0}
- {actor: rank 1, does: 'call 0: push to rank 0, buffer 0', late: true}
- actor: rank 1
  does: 'call 0: push to rank 0, buffer 0'
  lands: 4
  parts: [0]
- {actor: rank 0, does: 'call 0: poll buffer 0, slot 1'}
- actor: rank 1
  does: 'call 0: push to rank 0, buffer 0'
  lands: 4
  parts: [1, 2, 3]
- {actor: rank 0, does: 'call 0: push to rank 0, buffer 0'}
- {actor: rank 0, does: 'call 0: push to rank 1, buffer 0'}
- {actor: rank 0, does: 'call 0: poll buffer 0, slot 2'}
