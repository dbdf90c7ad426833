"""What nodes say to each other. All of it is plain data that msgspec can put on a socket."""

from typing import Literal, dataclass_transform

from msgspec import Struct

from pdsim.core.keys import Role
from pdsim.core.pages import Pages
from pdsim.core.placement import Placement
from pdsim.core.request import Request

Outcome = Literal["completed", "rejected", "failed", "aborted"]


class KVPoll:
    """Ranks agree by taking the minimum: one failure fails all, else the slowest decides.

    Plain integers, since an enum's members are slow to look up in every poll.
    """

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


@dataclass_transform(frozen_default=True)
class Data(Struct, frozen=True, array_like=True, gc=False):
    pass


class Address(Data):
    """One life of a node. After a restart the old address reaches nobody."""

    node: int
    epoch: int = 0
    endpoint: str = ""  # whatever the backend needs to reach it


class HeadSlice(Data):
    """Which of the writer's KV heads go where among the receiver's, both counted locally."""

    source: int
    target: int
    count: int


class Lease(Data):
    """Where a computed prompt lies on each of prefill's ranks, for decode to read."""

    holder: Address  # prefill's leader, which times it
    pages: Pages
    slot: int
    placement: Placement | None = None


class BaseMessage(Data, tag=True):
    pass


class Generate(BaseMessage):
    """One leg of a request: router to a leader."""

    rid: int
    room: int
    request: Request
    prefill_replica: int
    prefill_epoch: int
    lease: Lease | None = None  # for a decode leg that is to pull


class Abort(BaseMessage):
    rid: int


class Inquire(BaseMessage):
    """Router to a leader: say so if you do not know this request."""

    rid: int


class Control(BaseMessage):
    """A request that every rank of a replica must join: router to rank 0."""

    id: int
    action: Literal["flush_cache", "health_check"]


class ControlDone(BaseMessage):
    id: int
    ok: bool


class LegEnded(BaseMessage):
    rid: int
    role: Role
    outcome: Outcome
    reason: str = ""
    lease: Lease | None = None  # from a prefill leg whose pages are to be pulled


class ReplicaUp(BaseMessage):
    """World to router."""

    role: Role
    replica: int
    ranks: tuple[Address, ...]


class ReplicaDown(BaseMessage):
    role: Role
    replica: int


class Destinations(BaseMessage):
    """Decode rank to prefill rank: where to write. It is answered by a `Status`."""

    rid: int
    room: int
    sender: Address
    expected: int  # how many decode ranks this prefill rank will hear from
    pages: Pages
    heads: HeadSlice | None  # None for a dummy, which writes no KV
    slot: int | None  # None unless this prefill rank writes the metadata
    serial: int = 0  # rises with each that the sender makes, so that a repeat can be told
    placement: Placement | None = None


class Cancel(BaseMessage):
    """Decode rank to prefill rank: start no more writes, and answer as soon as none is out."""

    rid: int
    room: int
    sender: Address


class Status(BaseMessage):
    """Prefill rank to decode rank: its KV writes are over, for good or ill."""

    rid: int
    room: int
    sender: Address
    ok: bool


class Heartbeat(BaseMessage):
    """Decode's leader to prefill's: these leases are still wanted."""

    rids: tuple[int, ...]


class Notification(BaseMessage):
    """Decode rank to prefill's leader: it has no more use for the lease."""

    rid: int
    sender: Address
    expected: int  # how many decode ranks must say so


class Ballot(BaseMessage):
    """Requests in one queue, and a KVPoll for each."""

    queue: str
    rids: tuple[int, ...]
    polls: tuple[int, ...] = ()


class Note(BaseMessage):
    """A patch's own message."""

    name: str
    rid: int = -1
    sender: Address | None = None
    values: tuple[int, ...] = ()


Message = (
    Generate
    | Abort
    | Inquire
    | Control
    | ControlDone
    | LegEnded
    | ReplicaUp
    | ReplicaDown
    | Destinations
    | Cancel
    | Status
    | Heartbeat
    | Notification
    | Ballot
    | Note
)
