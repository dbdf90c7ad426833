"""The few operations that a node may ask of the world.

A node's tasks are coroutines that take turns: between two awaits nothing else on the node runs.
What a port returns is awaited once, by one task. Operations marked "starts at once" go ahead
whether or not anyone awaits them yet; all others must be awaited straight away.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pdsim.core.batch import Batch, Horizon, MultiStepOutput, Output, Turn
from pdsim.core.events import Event
from pdsim.core.messages import Address, Data, HeadSlice, Message
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages

Task = Coroutine[Any, Any, None]

# What a health probe gives in place of an epoch.
REFUSED = -1  # nothing listens there: the replica is dead
SILENT = -2  # no answer in time, which proves nothing


class Signal(Protocol):
    """A flag for one waiter. It stays set until a wait takes it."""

    def set(self) -> None: ...

    def wait(self, timeout_ns: int | None = None) -> Awaitable[bool]:
        """False if the time ran out."""


class Lock(Protocol):
    def acquire(self) -> Awaitable[None]: ...

    def release(self) -> None: ...


class Host(Protocol):
    """Time, tasks and waiting."""

    def now_ns(self) -> int:
        """This node's clock, from the start of the run."""

    def sleep(self, duration_ns: int) -> Awaitable[None]: ...

    def spawn(self, name: str, task: Task) -> None:
        """An exception in any task takes the node's replica down, as a `crash` finding."""

    def signal(self, name: str) -> Signal: ...

    def lock(self, name: str) -> Lock: ...

    def rest(
        self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None
    ) -> Awaitable[MultiStepOutput | None]:
        """End a scheduler iteration, letting the node's other tasks run.

        `quiet` promises that further iterations would change nothing (but for repeating the
        decode step, if there is a horizon) until a message or a metadata write arrives, `wake` is
        called, or the deadline comes. The world may skip those iterations. It never has to.
        """

    def wake(self) -> None:
        """Another task has changed something that the scheduler polls."""


class Mailbox(Protocol):
    """Messages between two nodes keep their order. Those to a dead node fill a finite buffer."""

    @property
    def address(self) -> Address: ...

    def try_send(self, to: Address, message: Message) -> bool:
        """False if the socket's buffer is full."""

    def send(self, to: Address, message: Message, timeout_ns: int | None) -> Awaitable[bool]:
        """Wait for room in the buffer. False if the time ran out, and nothing was sent."""

    def drain(self) -> list[Message]: ...

    def wait(self) -> Awaitable[None]:
        """Until there is something to drain."""


class Group(Protocol):
    """Host-side collectives. They match by order; `tag` only names the call in a finding."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def broadcast(self, tag: str, messages: list[Message]) -> Awaitable[list[Message]]:
        """From member 0."""

    def all_reduce_min(
        self, tag: str, votes: list[int], rids: Sequence[int]
    ) -> Awaitable[list[int]]:
        """Votes are bytes, matched by position. `rids` tells the judge what they were about."""

    def all_gather(self, tag: str, values: list[int]) -> Awaitable[list[list[int]]]: ...

    def send(self, to: int, turn: Turn, blocking: bool = False) -> Awaitable[None]:
        """May return only once it has been received; must, if `blocking`."""

    def recv(self, source: int) -> Awaitable[Turn]: ...


class Executor(Protocol):
    """The model on its stream. Work runs in the order it was launched, apart from the host."""

    def launch(self, batch: Batch) -> Awaitable[Output]:
        """Starts at once. A forward pass is a collective over the TP group."""

    def offload(self, pages: Pages, tokens: int) -> Awaitable[object]:
        """Copy the KV of the first `tokens` positions to host memory."""

    def restore(self, copy: object, pages: Pages) -> Awaitable[None]: ...

    def copy(self, rid: int, source: Pages, target: Pages, delay_ns: int = 0) -> Awaitable[None]:
        """To the host tier's pages. Starts at once, and need not keep its place in the stream."""


class KVWrite(Data):
    """All layers that its owner has of `source`, to the same layers of `target`, page for page."""

    rid: int
    source: Pages
    target: Pages
    heads: HeadSlice
    # For a fault that says when it lands: a simulated link adds no time to that.
    has_crossed_link: bool = False


class Transport(Protocol):
    """One-sided writes and reads. They heed no stream, land in any order and cannot be recalled.

    True means landed. False means that it failed, perhaps part-way, and nothing more will land.
    None means that it timed out, and may still land within `timeouts.late_write_s`.
    `delay_ns` holds a write back on the wire, for faults.
    """

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        """Starts at once."""

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        """Starts at once."""

    def read_kv(self, owner: Address, read: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        """Starts at once. The source is the owner's, and the target this rank's."""

    def read_metadata(
        self, owner: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        """Starts at once."""

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None: ...

    def load_metadata(self, slot: int) -> Metadata | None: ...


class Routes(Protocol):
    """The bootstrap server of each prefill replica, whose address outlives a restart."""

    def register(self) -> Awaitable[None]:
        """Enter this prefill rank's address in its own replica's table."""

    def lookup(self, replica: int, timeout_ns: int | None) -> Awaitable[tuple[Address, ...] | None]:
        """Every rank's address; None on any failure, or if some have yet to register."""

    def probe(self, replica: int, timeout_ns: int) -> Awaitable[int]:
        """The replica's epoch, REFUSED or SILENT."""


def _never(point: str, rid: int) -> bool:
    return False


@dataclass(kw_only=True)
class NodePorts:
    """All that the router has."""

    host: Host
    mailbox: Mailbox
    emit: Callable[[Event], None]
    fault_point: Callable[[str, int], bool] = _never


@dataclass(kw_only=True)
class RankPorts(NodePorts):
    router: Address
    attn_tp: Group
    tp: Group  # the same object as `attn_tp` without DP attention
    pp: Group
    executor: Executor
    transport: Transport
    routes: Routes
