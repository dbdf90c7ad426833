"""What pdsim and a rank of SGLang say to each other.

One thread of one rank runs at a time. It runs until it would block, reports what it did and what
it waits for, and stands still until it is resumed.
"""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from pdsim.core.events import Event
from pdsim.core.findings import Stuck
from pdsim.core.keys import Role
from pdsim.core.messages import Abort, Control, ControlDone, Data, Generate, LegEnded
from pdsim.core.pages import Pages
from pdsim.scenario.model import Model

SCHEDULER_THREAD = 0
INSPECTOR = -1  # no thread: resuming it gives an `Inspection`

Input = Generate | Abort | Control
Frame = tuple[str, int, str]  # file, line and function


def describe(frames: Iterable[Frame]) -> tuple[str, ...]:
    return tuple(f"{file}:{line} in {function}" for file, line, function in frames)


class RankDiedError(Exception):
    """Its process did, with no exception that Python saw."""


class RankSpec(Struct, frozen=True, kw_only=True):
    role: Role
    rank: int  # in its replica
    world_size: int
    tp_rank: int
    pp_rank: int
    dp_rank: int | None
    is_leader: bool
    is_last_stage: bool
    attention_group: tuple[int, ...]
    server_args: dict[str, Any]  # a release is given those that it knows
    engine_args: dict[str, Any]  # the user's, which it must know
    environment: dict[str, str]
    model: Model
    layers: tuple[int, int]
    attention_heads: tuple[int, int]
    kv_heads: tuple[int, int]
    bootstrap_ports: list[int]  # by prefill replica
    timers: dict[str, float]
    clip_max_new_tokens: int
    started_ns: int
    first_port: int  # of those that it gets in memory
    folder: str  # this life of the replica's own
    is_real: bool  # in a process of its own, over real libraries


class Tagged(Data, tag=True):
    pass


# What a thread waits for.


class Started(Tagged):
    """The scheduler is about to enter its loop."""


class Iterate(Tagged):
    """The scheduler is about to take in requests."""

    busy: bool  # with a batch, in the iteration that has just ended
    has_requests: bool


class Park(Tagged):
    """For another of the rank's threads to wake it."""

    timeout_ns: int | None
    is_polling: bool = False  # then any news on the rank wakes it too


class AwaitForward(Tagged):
    """For the oldest forward pass to be over."""


class HostCopy(Tagged):
    """For a retracted request's KV to leave the device or return to it."""

    tokens: int


class Collective(Tagged):
    """For the other members to reach the same call. Each is then given everyone's payload."""

    group: str
    members: tuple[int, ...]
    call: str
    payload: bytes


class Match(Tagged):
    """For the other end of a point-to-point call, the `index`th on its channel."""

    channel: str
    peer: int
    index: int
    is_send: bool


class Http(Tagged):
    replica: int
    probe: bool  # of health; otherwise a route lookup
    timeout_ns: int | None


class Receive(Tagged):
    """For a message from another rank."""

    endpoint: str
    timeout_ns: int | None = None


class Write(Tagged):
    rid: int
    session: str
    part: Literal["kv", "metadata", "probe"]
    source: Pages
    target: list[tuple[int, int]]  # addresses and lengths


class Exited(Tagged):
    pass


Wait = (
    Started
    | Iterate
    | Park
    | AwaitForward
    | HostCopy
    | Collective
    | Match
    | Http
    | Receive
    | Write
    | Exited
)


# What a thread has done, beside events.


class Buffers(Data):
    """Where a pool lies in a rank's memory: one buffer for each layer's keys or values."""

    starts: list[int]
    size_bytes: int
    unit_bytes: int  # of a page or a slot
    first_unit: int


class Ready(Tagged):
    pages: Buffers
    slots: Buffers


class Bound(Tagged):
    """Other ranks can reach this one by this socket endpoint or transfer session."""

    name: str


class ThreadStarted(Tagged):
    thread: int
    name: str


class Woken(Tagged):
    thread: int


class Sent(Tagged):
    endpoint: str
    kind: str
    rid: int
    frames: list[bytes]


class Posted(Tagged):
    """A point-to-point send, or with no payload a receive."""

    channel: str
    payload: bytes | None


class Forward(Tagged):
    kind: Literal["prefill", "decode", "idle"]
    rids: list[int]
    starts: list[int]
    counts: list[int]
    chunked: list[int] = []  # those whose prompt, as SGLang has it, goes on after this pass


class Wrote(Tagged):
    """What the transfer engine made of the write that this thread was last let make."""

    ok: bool


class Unsupported(Tagged):
    """Something that is the harness's fault, and so no finding."""

    error: str


class Inspection(Tagged):
    stuck: list[Stuck]
    stacks: list[tuple[str, list[Frame]]]  # by thread, the scheduler's first; outermost first
    metrics: str  # for Prometheus, if SGLang collects any
    loads: str  # and then its answer to /v1/loads, which stays fresh in a stall


Answer = LegEnded | ControlDone
Deed = (
    Event
    | Answer
    | Ready
    | Bound
    | ThreadStarted
    | Woken
    | Sent
    | Posted
    | Forward
    | Wrote
    | Unsupported
    | Inspection
)


class Report(Data):
    deeds: list[Deed]
    wait: Wait


class Resume(Data):
    thread: int
    now_ns: int
    ok: bool = True  # False if a call is to fail, or the time has run out
    inputs: tuple[Input, ...] = ()
    payloads: list[bytes] = []
    lands_in_ns: int | None = None  # for a write that is to report a timeout, and land all the same
