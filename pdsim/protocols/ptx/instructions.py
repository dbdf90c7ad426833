"""PTX instructions as the interpreter runs them, and the terms of the memory model."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from pdsim.protocols.ptx.parse import Statement

# Generic addresses: each window and each allocation is this far from the next.
WINDOW_BYTES = 1 << 40
WINDOWS = {"local": WINDOW_BYTES, "param": 2 * WINDOW_BYTES, "shared": 3 * WINDOW_BYTES}


class Scope(IntEnum):
    NONE = 0
    CTA = 1
    CLUSTER = 2
    GPU = 3
    SYS = 4


class Order(NamedTuple):
    """The threads for which an access is atomic, and whether it acquires or releases for them."""

    scope: Scope = Scope.NONE  # a plain access has none
    acquires: bool = False
    releases: bool = False


PLAIN = Order()


class Kind(Enum):
    COMPUTE = auto()
    BRANCH = auto()
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    FENCE = auto()
    BARRIER = auto()
    WAIT = auto()  # for the kernel before
    TRIGGER = auto()
    TRAP = auto()
    EXIT = auto()


class Access(NamedTuple):
    base: int  # the register that holds the address
    offset: int
    values: tuple[int, ...]  # the registers that are loaded or stored, or an atomic's operands
    type_name: str
    value_bytes: int
    is_local: bool = False
    update: Callable[..., int] | None = None  # an atomic's, from the old value and its operands

    @property
    def size_bytes(self) -> int:
        return self.value_bytes * (1 if self.update else len(self.values))


class Barrier(NamedTuple):
    name: str  # "warp", "cluster", or "block" and a number
    arrives: bool
    waits: bool
    members: int | None = None  # the register that holds a count of threads or a mask of lanes
    orders_memory: bool = True


@dataclass(slots=True, eq=False)
class Instruction:
    """Operands are indices into one list that holds registers, constants and special registers."""

    statement: Statement
    kind: Kind
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    guard: int | None = None
    skips_on: int = 0  # the guard's value under which it does nothing
    compute: Callable[[list[int]], None] | None = None
    target: int = 0
    access: Access | None = None
    order: Order = PLAIN
    barrier: Barrier | None = None
