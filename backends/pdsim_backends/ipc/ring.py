"""SGLang's shared-memory broadcast ring, in the steps that pdsim.protocols.ring checks."""

import struct
from typing import Any

from pdsim_backends.ipc.channel import Channel
from pdsim_backends.ipc.shared_memory import SharedMemory, share_memory

CHUNKS, CHUNK_BYTES = 6, 4 * 2**20  # pages that no message reaches take no memory

_LENGTH = struct.Struct("<i")
_OVERFLOWED = -1


class BroadcastRing:
    """One member's messages to all the others, in order.

    Each chunk has a flag that says it is written, and one for each reader that says it was read.
    """

    def __init__(self, memory: SharedMemory, writer: int) -> None:
        self._memory = memory
        area, members = memory.areas[writer], len(memory.areas)
        self._chunks = [area[n * CHUNK_BYTES :][:CHUNK_BYTES] for n in range(CHUNKS)]
        self._flags = [area[CHUNKS * CHUNK_BYTES + n * members :][:members] for n in range(CHUNKS)]
        self._own_flag = memory.rank + (memory.rank < writer)
        self._messages = 0

    def put(self, payload: bytes) -> bool:
        """False if it is too large. Then the readers get None in its place."""
        chunk, flags = self._next()
        self._memory.wait(lambda: not flags[0] or all(flags[1:]), recheck_ms=1)
        flags[0] = 0
        fits = _LENGTH.size + len(payload) <= CHUNK_BYTES
        _LENGTH.pack_into(chunk, 0, len(payload) if fits else _OVERFLOWED)
        if fits:
            chunk[_LENGTH.size : _LENGTH.size + len(payload)] = payload
        # In this order: with `written` raised first, the chunk would for a moment look free again.
        for reader in range(1, len(flags)):
            flags[reader] = 0
        flags[0] = 1
        self._memory.wake(self._memory.peers)
        return fits

    def get(self) -> bytes | None:
        chunk, flags = self._next()
        # Its own flag first: only this reader raises it, so once low it stays low.
        self._memory.wait(lambda: not flags[self._own_flag] and flags[0] == 1)
        (length,) = _LENGTH.unpack_from(chunk)
        payload = None if length == _OVERFLOWED else bytes(chunk[_LENGTH.size :][:length])
        flags[self._own_flag] = 1
        return payload

    def _next(self) -> tuple[memoryview, memoryview]:
        index = self._messages % CHUNKS
        self._messages += 1
        return self._chunks[index], self._flags[index]


class RingChannel(Channel):
    """Every member writes a ring. A message that overflows a chunk goes over gloo's sockets.

    A member that never writes leaves the others asleep, and the watchdog names it.
    """

    def __init__(self, group: Any, memory: SharedMemory) -> None:
        super().__init__(group)
        self._rings = [BroadcastRing(memory, writer) for writer in range(self.size)]

    def broadcast(self, payload: bytes, source: int = 0) -> bytes:
        if (message := self._through_ring(source, payload)) is not None:
            return message
        return super().all_gather(payload if self.rank == source else b"")[source]

    def all_gather(self, payload: bytes) -> list[bytes]:
        own = self._through_ring(self.rank, payload)
        messages = [own if n == self.rank else ring.get() for n, ring in enumerate(self._rings)]
        overflow = super().all_gather(payload if own is None else b"") if None in messages else []
        return [overflow[n] if message is None else message for n, message in enumerate(messages)]

    def _through_ring(self, writer: int, payload: bytes) -> bytes | None:
        if writer != self.rank:
            return self._rings[writer].get()
        return payload if self._rings[writer].put(payload) else None


def open_channel(group: Any) -> Channel:
    """Collective over a gloo group. It has rings if the members can share memory."""
    sockets = Channel(group)
    memory = share_memory(sockets, CHUNKS * (CHUNK_BYTES + sockets.size))
    return RingChannel(group, memory) if memory else sockets
