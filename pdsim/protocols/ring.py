"""The one-writer, many-reader ring of SGLang's shm_broadcast.

Each chunk has one byte that says it is written, and one for each reader that says it was read.
"""

from functools import partial
from hashlib import blake2b

from pdsim.protocols.model import Actors, Protocol
from pdsim.protocols.ops import PACKET_BYTES, Fail, Fence, Forget, Load, Program, Store
from pdsim.scenario.protocol import RingScenario


class Ring(Protocol[RingScenario]):
    checks_alignment = False  # a CPU copies bytes from anywhere

    def setup(self) -> None:
        chunks = range(self.keys.chunks)
        self.data = [self.region(f"chunk {chunk}", PACKET_BYTES) for chunk in chunks]
        self.flags = [self.region(f"chunk {c}'s flags", 1 + self.keys.readers) for c in chunks]
        self.readers = [f"reader {index}" for index in range(self.keys.readers)]

    def actors(self) -> Actors:
        readers = {name: partial(self.reader, index) for index, name in enumerate(self.readers)}
        return {"writer": self.writer, **readers}

    def bounds(self) -> str:
        keys = self.keys
        return f"ring of {keys.chunks} chunks, {keys.readers} readers, {keys.messages} messages"

    def fence(self) -> Program:
        if self.keys.fences:
            yield Fence()

    def writer(self) -> Program:
        for message in range(self.keys.messages):
            yield Forget(message)
            chunk = message % self.keys.chunks
            flags = self.flags[chunk]
            yield Load(
                f"message {message}: wait until chunk {chunk} is free",
                flags.at(),
                flags.size_bytes,
                until=lambda data: not data[0] or all(data[1:]),
                waits_for=tuple(self.readers),
            )
            yield Store(f"message {message}: lower the written flag", {flags.at(): b"\0"})
            yield from self.fence()
            yield Store(f"message {message}: write", {self.data[chunk].at(): _payload(message)})
            yield from self.fence()
            yield from self.publish(message, chunk)

    def publish(self, message: int, chunk: int) -> Program:
        flags = self.flags[chunk]
        unread = bytes(self.keys.readers)
        steps = [
            Store(f"message {message}: reset the read flags", {flags.at(1): unread}),
            Store(f"message {message}: raise the written flag", {flags.at(): b"\1"}),
        ]
        first, second = steps if self.keys.publish == "reset-then-written" else reversed(steps)
        yield first
        yield from self.fence()
        yield second

    def reader(self, index: int) -> Program:
        for message in range(self.keys.messages):
            yield Forget(message)
            chunk = message % self.keys.chunks
            yield from self.acquire(index, message, chunk)
            data = yield Load(f"message {message}: read", self.data[chunk].at(), PACKET_BYTES)
            if data != _payload(message):
                what = f"message {message}: chunk {chunk} holds other bytes than were sent"
                yield Fail("corruption", what, "wrong message")
            own_flag = self.flags[chunk].at(1 + index)
            yield Store(f"message {message}: raise the read flag", {own_flag: b"\1"})

    def acquire(self, index: int, message: int, chunk: int) -> Program:
        """Two loads, own flag first. Only this reader raises it, so once low it stays low."""
        for name, offset, wanted in ("read", 1 + index, b"\0"), ("written", 0, b"\1"):
            yield Load(
                f"message {message}: poll the {name} flag",
                self.flags[chunk].at(offset),
                1,
                until=wanted.__eq__,
                waits_for=("writer",),
            )


def _payload(message: int) -> bytes:
    return blake2b(str(message).encode(), digest_size=PACKET_BYTES).digest()
