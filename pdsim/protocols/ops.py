"""What an actor of a flag protocol can do. Its program is a generator that yields these."""

from collections.abc import Callable, Generator, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeVar

WORD_BYTES = 4
PACKET_BYTES = 16


def word(value: int) -> bytes:
    return (value % 2**32).to_bytes(WORD_BYTES, "little")


def number(data: bytes) -> int:
    return int.from_bytes(data, "little")


@dataclass(frozen=True, eq=False)
class Region:
    """One allocation. An access outside it is a crash."""

    name: str
    size_bytes: int
    start: int  # in the model's flat address space
    pattern: bytes  # its first contents, repeated
    rank: int | None  # whose device holds it
    private_to: str | None  # the one actor that touches it, whose accesses then cost no step

    def at(self, offset_bytes: int = 0) -> "Address":
        return Address(self, offset_bytes)

    def filled(self, pattern: bytes) -> bytes:
        return (pattern * (self.size_bytes // len(pattern) + 1))[: self.size_bytes]


class Address(NamedTuple):
    region: Region
    offset_bytes: int

    def __str__(self) -> str:
        return f"{self.region.name}+{self.offset_bytes}"


@dataclass(frozen=True)
class Store:
    """Issues stores. Each word lands some time later, in any order, until a `Fence`."""

    what: str
    data: dict[Address, bytes]
    tag: Hashable = None  # lets a real backend recognise the step


@dataclass(frozen=True)
class Load:
    """Reads bytes and gives them back. With `until`, spins until they satisfy it."""

    what: str
    address: Address
    size_bytes: int = WORD_BYTES
    _: KW_ONLY
    until: Callable[[bytes], bool] | None = None
    waits_for: tuple[str, ...] = ()
    tag: Hashable = None


@dataclass(frozen=True)
class Poll:
    """Spins on several places at once, and gives back what `settle` makes of their bytes."""

    what: str
    places: tuple[tuple[Address, int], ...]  # each with its size
    settle: Callable[[bytes], Hashable]  # None: keep spinning
    waits_for: tuple[str, ...] = ()
    tag: Hashable = None

    @property
    def address(self) -> str:
        return " and ".join(str(address) for address, _ in self.places)


@dataclass(frozen=True)
class Update:
    """Changes a word atomically and gives back its old value. Spins while `change` gives None."""

    what: str
    address: Address
    change: Callable[[int], int | None]
    waits_for: tuple[str, ...] = ()
    _: KW_ONLY
    adds: int | None = None  # set if it only adds this much, and then it gives back nothing
    tag: Hashable = None


@dataclass(frozen=True)
class Signal:
    """Adds to a counter that nothing else writes: a launch, or arrival at a barrier."""

    what: str
    counter: "Counter"
    _: KW_ONLY
    amount: int = 1
    orders_memory: bool = True  # whoever awaits it also sees what the actor has seen
    tag: Hashable = None


@dataclass(frozen=True)
class Await:
    """Blocks until a counter, and any `others`, have reached `count`."""

    what: str
    counter: "Counter"
    count: int
    waits_for: tuple[str, ...] = ()
    idle: bool = False  # waiting here for ever is no hang, as for a stream with no work
    _: KW_ONLY
    others: tuple["Counter", ...] = ()
    tag: Hashable = None


@dataclass(frozen=True)
class Counter:
    """Only rises, and only `Await` reads it, so the checker need not reorder its steps."""

    address: Address


@dataclass(frozen=True)
class Choose:
    """Gives back any number below `options`: something outside the protocol decides."""

    what: str
    options: int = 2


@dataclass(frozen=True)
class Fence:
    """The actor's earlier stores land before its next step: all, or those to one rank's memory."""

    rank: int | None = None


@dataclass(frozen=True)
class Fail:
    """Ends the run with a finding, unless the scenario ignores that verdict."""

    verdict: Literal["corruption", "crash"]
    what: str
    mechanism: str = "failed assertion"


@dataclass(frozen=True)
class Forget:
    """Promises that the rest of the program depends on `key` alone, not on values read so far.

    Without it, two runs of an actor that read different values never count as one state.
    """

    key: Hashable


Action = Store | Load | Poll | Update | Signal | Await | Choose
Op = Action | Fence | Fail | Forget
_Result = TypeVar("_Result")
Steps = Generator[Op, Any, _Result]
Program = Steps[None]
