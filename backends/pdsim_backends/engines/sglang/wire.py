"""What pdsim and the SGLang processes say to each other.

One thread of one rank runs at a time. It runs until it would block, reports what it did and what
it waits for, and stands still until it is resumed.
"""

import socket
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from pdsim.core.events import Event
from pdsim.core.findings import Stuck
from pdsim.core.keys import Role
from pdsim.core.messages import Abort, Control, ControlDone, Data, Generate, LegEnded
from pdsim.core.pages import Pages
from pdsim.scenario.schema import Timeouts

SCHEDULER_THREAD = 0

Input = Generate | Abort | Control


class RankSpec(Struct, frozen=True, kw_only=True):
    role: Role
    rank: int
    server_args: dict[str, Any]
    environment: dict[str, str]
    model: dict[str, int]  # the fields of a `Model` that the toy forward pass needs
    attention_heads: tuple[int, int]
    kv_heads: tuple[int, int]
    bootstrap_ports: list[int]  # by prefill replica
    timeouts: Timeouts
    clip_max_new_tokens: int
    folder: str  # this life of the replica's own
    address: str  # where pdsim listens for this rank
    log: str


class Tagged(Data, tag=True):
    pass


# To and from the process that has imported SGLang.


class Imported(Tagged):
    version: str
    isolated: bool  # in a network namespace that has loopback alone


class Fork(Tagged):
    spec: RankSpec


class Kill(Tagged):
    pid: int


class FindPort(Tagged):
    pass


Order = Fork | Kill | FindPort


# What a thread waits for.


class Iterate(Tagged):
    """The scheduler is about to take in requests."""

    busy: bool  # with a batch, in the iteration that has just ended
    stuck: list[Stuck]  # its requests, if it was not


class AwaitForward(Tagged):
    """For the oldest forward pass whose result it has not yet read."""


class AwaitStream(Tagged):
    """For the first `passes` forward passes to be over."""

    passes: int


class HostCopy(Tagged):
    """For a retracted request's KV to leave the device or return to it."""

    tokens: int


class Collective(Tagged):
    """For the other ranks to reach the same call."""

    call: str


class Sleep(Tagged):
    duration_ns: int


class Http(Tagged):
    replica: int
    probe: bool  # of health; otherwise a route lookup
    timeout_ns: int | None


class Receive(Tagged):
    """For a message from the other side."""


class Dequeue(Tagged):
    queue: int


class Write(Tagged):
    rid: int
    session: str
    part: Literal["kv", "metadata"]
    source: Pages
    target: Pages


class Exited(Tagged):
    pass


Wait = (
    Iterate
    | AwaitForward
    | AwaitStream
    | HostCopy
    | Collective
    | Sleep
    | Http
    | Receive
    | Dequeue
    | Write
    | Exited
)


# What a thread has done, beside events.


class Ready(Tagged):
    endpoint: str
    session: str


class ThreadStarted(Tagged):
    thread: int
    name: str


class Enqueued(Tagged):
    queue: int


class Sent(Tagged):
    endpoint: str
    kind: Literal["register", "destinations", "status", "cancel"]
    rid: int
    digest: int


class Forward(Tagged):
    kind: Literal["prefill", "decode"]
    rids: list[int]
    starts: list[int]
    counts: list[int]
    chunked: list[int] = []  # those whose prompt, as SGLang has it, goes on after this pass


class Wrote(Tagged):
    """What Mooncake made of the write that was last let through."""

    ok: bool


class Unsupported(Tagged):
    """An exception that is the harness's fault, and so no finding."""

    error: str


Answer = LegEnded | ControlDone
Deed = Event | Answer | Ready | ThreadStarted | Enqueued | Sent | Forward | Wrote | Unsupported


class Report(Data):
    deeds: list[Deed]
    wait: Wait
    stack: tuple[str, ...]  # in SGLang's code


class Resume(Data):
    thread: int
    now_ns: int
    ok: bool = True  # whether the write or the HTTP call may go ahead
    inputs: tuple[Input, ...] = ()
    digest: int = 0  # of the message to deliver


Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Length-prefixed msgpack on a Unix socket."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self._connection.sendall(len(body).to_bytes(4, "little") + body)

    def receive(self) -> Incoming:
        """Raises EOFError once the other end has gone."""
        size = int.from_bytes(self._reader.read(4), "little")
        body = self._reader.read(size)
        if not size or len(body) < size:
            raise EOFError
        return self._decoder.decode(body)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()
