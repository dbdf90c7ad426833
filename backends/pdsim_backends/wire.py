"""What the launcher and a rank say to each other, as length-prefixed MessagePack over TCP."""

import struct
from typing import Any

import msgspec

from pdsim.core.events import Event
from pdsim.core.messages import Address
from pdsim.scenario.deployment import Deployment
from pdsim_backends.node.records import HostPort, Mismatch, Snapshot
from pdsim_backends.transports.sizes import Space

LENGTH = struct.Struct("<I")


class Frame(msgspec.Struct, tag=True):
    pass


class Machine(msgspec.Struct, frozen=True):
    host: str  # the address that its ranks listen on
    name: str
    cores: int
    memory_bytes: int
    gpus: tuple[tuple[str, int], ...]  # name and bytes of memory


class RankAssignment(msgspec.Struct, frozen=True, kw_only=True):
    """What a rank keeps for as long as its process lives."""

    process: int
    node: int
    gpu: int | None
    threads: int
    environment: dict[str, str]
    transport: str
    sizes_bytes: dict[Space, int]
    store: str | HostPort  # a file, or torchrun's store
    turns: str | None  # the file that ranks on a shared GPU queue in
    # Its default process group: the replica, or for symmetric memory every rank.
    world: str
    world_size: int
    world_rank: int


class PeerInfo(msgspec.Struct, frozen=True):
    """How to reach one rank during one run."""

    process: int
    address: Address
    transport: bytes


class Welcome(Frame):
    clock_ns: int


class Prepare(Frame):
    assignment: RankAssignment
    deployment: Deployment
    epoch: int
    program: str | None  # to run in place of the engine
    argument: Any


class Connect(Frame):
    peer_infos: list[PeerInfo]
    router: Address
    route_servers: list[HostPort]
    alive: set[int]  # processes, spares that sit this run out among them


class Start(Frame):
    origin_ns: int  # when the run began, on the launcher's clock


class Trigger(Frame):
    """A fault's anchor was reached. It goes in both directions."""

    index: int
    at_ns: int


class Inspect(Frame):
    pass


class Die(Frame):
    """Hand over the last events, then be killed."""


class Stop(Frame):
    pass


Command = Welcome | Prepare | Connect | Start | Trigger | Inspect | Die | Stop


class Hello(Frame):
    token: str
    process: int
    machine: Machine


class Prepared(Frame):
    peer_info: PeerInfo


class Ready(Frame):
    pass


class Events(Frame):
    until_ns: int  # no later batch holds an earlier event
    events: list[msgspec.Raw]  # for `decode_event`
    working_ns: int | None  # as `BusyTracker.look` gives it


class Diverged(Frame):
    mismatch: Mismatch


class GaveUp(Frame):
    """An all-reduce has stopped waiting for these nodes."""

    algorithm: str
    missing: list[int]


class Inspected(Frame):
    snapshot: Snapshot


class Returned(Frame):
    value: Any


class Stopped(Frame):
    refused_messages: int
    all_reduces: list[str]
    notes: list[str] = []
    is_reusable: bool = True


class Failed(Frame):
    """The rank is of no more use."""

    message: str
    bad_input: bool


Report = (
    Hello
    | Prepared
    | Ready
    | Events
    | Trigger
    | Diverged
    | GaveUp
    | Inspected
    | Returned
    | Stopped
    | Failed
)


def _encode_range(value: object) -> tuple[int, int]:
    if not isinstance(value, range):
        raise NotImplementedError(f"{type(value).__name__} is not plain data")
    return value.start, value.stop


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_range).encode
decode_command = msgspec.msgpack.Decoder(Command, dec_hook=lambda _, ends: range(*ends)).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
decode_event = msgspec.msgpack.Decoder(tuple[int, Event]).decode


def encode_event(at_ns: int, event: Event) -> msgspec.Raw:
    """At once, because its lists may be the engine's own, which go on changing."""
    return msgspec.Raw(_encode((at_ns, event)))


def encode(frame: Frame) -> bytes:
    body = _encode(frame)
    return LENGTH.pack(len(body)) + body
