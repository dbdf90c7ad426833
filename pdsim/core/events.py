"""What a run records. The world stamps each event with the true time and the node."""

from collections.abc import Callable

from pdsim.core.batch import Cadence, TokenDetails
from pdsim.core.keys import Role
from pdsim.core.messages import Data, Outcome
from pdsim.core.pages import Pages
from pdsim.core.request import Request

CACHE = -1  # the owner of pages in the prefix cache


class BaseEvent(Data, tag=True):
    pass


class Submitted(BaseEvent):
    request: Request


class Resolved(BaseEvent):
    """The router's last word to the client on one sample."""

    rid: int
    outcome: Outcome
    reason: str = ""


class WorkloadEnded(BaseEvent):
    """Every request has been submitted and resolved."""


class Moved(BaseEvent):
    """Emitted by every rank. A `done` queue means that the rank has forgotten the request."""

    rid: int
    queue: str


class FirstToken(BaseEvent):
    """To the client, from decode's leader."""

    rid: int
    token: int
    cached_tokens: int = 0
    details: TokenDetails | None = None


class Streamed(BaseEvent):
    """`steps` more tokens for each request, laid out as in `MultiStepOutput`."""

    rids: list[int]
    tokens: list[int]
    steps: int = 1
    cadence: Cadence | None = None  # None: all at once, now


class Launched(BaseEvent):
    kind: str
    rids: list[int]
    tokens: int


class Acquired(BaseEvent):
    """From a pool: `pages`, `slots`, or a patch's own. With no runs, one unit, such as a lock."""

    pool: str
    owner: int
    runs: Pages = ()


class Released(BaseEvent):
    pool: str
    owner: int
    runs: Pages = ()


class Cached(BaseEvent):
    """Pages pass from a request to the prefix cache."""

    rid: int
    runs: Pages


class PoolReset(BaseEvent):
    pool: str


class WriteStarted(BaseEvent):
    rid: int
    to: int
    part: str  # kv or metadata
    runs: Pages  # at the target


class WriteEnded(BaseEvent):
    rid: int
    to: int
    part: str
    ok: bool | None  # None: it timed out, and may still land


class ReadStarted(WriteStarted):
    """A write into the emitter's own memory, out of that of the node `to`."""


class ReadEnded(WriteEnded):
    pass


class AbortSeen(BaseEvent):
    rid: int


class TimedOut(BaseEvent):
    rid: int
    timer: str
    waited_ns: int  # the timer's length
    late_ns: int = 0  # how long after the deadline it was noticed


class Reached(BaseEvent):
    """A named protocol point or rare state. Faults can anchor on it, as on a queue."""

    point: str
    rid: int = -1


class Counted(BaseEvent):
    """Adds to one of the result's `features`. Only a leader emits it."""

    name: str
    amount: int = 1


class ControlSent(BaseEvent):
    id: int
    action: str
    role: Role
    replica: int


class ControlAnswered(BaseEvent):
    id: int
    ok: bool


class FaultStarted(BaseEvent):
    """`index` is into the scenario's faults. A fault that acts several times says so each time."""

    index: int
    for_ns: int = 0
    rid: int = -1


class ReplicaKilled(BaseEvent):
    """By a fault, so no finding. What its ranks held is gone with them."""

    role: Role
    replica: int


class ReplicaRestarted(BaseEvent):
    role: Role
    replica: int


class Violated(BaseEvent):
    """A patch's own invariant failed."""

    verdict: str
    invariant: str
    detail: str


class PieceRan(BaseEvent):
    """A patch's piece was called for the first time on this node. It is no part of the digest."""

    piece: str


class Crashed(BaseEvent):
    error: str
    traceback: tuple[str, ...]  # "file:line in function", outermost first


Event = (
    Submitted
    | Resolved
    | WorkloadEnded
    | Moved
    | FirstToken
    | Streamed
    | Launched
    | Acquired
    | Released
    | Cached
    | PoolReset
    | WriteStarted
    | WriteEnded
    | ReadStarted
    | ReadEnded
    | AbortSeen
    | TimedOut
    | Reached
    | Counted
    | ControlSent
    | ControlAnswered
    | FaultStarted
    | ReplicaKilled
    | ReplicaRestarted
    | Violated
    | PieceRan
    | Crashed
)

Observer = Callable[[int, int, Event], None]  # time in nanoseconds, node, event
