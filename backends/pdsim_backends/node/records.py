"""What a node can say of itself: where it listens, and what the watchdog asks."""

from msgspec import Struct

from pdsim.core.findings import Stuck

HostPort = tuple[str, int]


class Blocked(Struct, frozen=True, array_like=True):
    """What a task is waiting for."""

    operation: str
    nodes: tuple[int, ...] = ()  # that it may be waiting for
    # For an operation of a group: the order that it belongs to, and its place in that order.
    order: str = ""
    sequence: int = 0
    collective: bool = False  # if so, it waits only for the nodes that have not come as far


class TaskState(Struct, frozen=True, array_like=True):
    name: str
    stack: tuple[str, ...]
    blocked: Blocked | None = None  # None if it sleeps, or waits for work
    for_ns: int = 0
    holder: str = ""  # the task that has the lock that it wants


class Call(Struct, frozen=True, array_like=True):
    """One rank's entry into a collective."""

    sequence: int
    kind: str
    shape: tuple[int, ...]
    tag: str
    rids: tuple[int, ...] = ()
    spans: tuple[tuple[int, int], ...] = ()  # of a forward pass: each row's start and count


class Mismatch(Struct, frozen=True, array_like=True):
    """Two calls that should have been the same."""

    order: str
    calls: dict[int, Call]  # by node


class Snapshot(Struct, kw_only=True):
    tasks: list[TaskState] = []
    stuck: list[Stuck] = []
    calls: dict[str, list[Call]] = {}  # the last few in each order
    busy_iterations: int = 0  # since the last that changed nothing
    # The main thread's stack, in place of all the above, if it would not stop to answer.
    runaway: tuple[str, ...] = ()
    cpu_ns: int = 0
