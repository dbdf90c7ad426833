"""A thread of a compiled kernel as an actor, whose accesses and barriers are its steps."""

from collections import Counter as Tally
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.device import Dependency
from pdsim.protocols.model import Protocol
from pdsim.protocols.ops import (
    Address,
    Await,
    Counter,
    Fail,
    Fence,
    Load,
    Poll,
    Program,
    Region,
    Signal,
    Steps,
    Store,
    Update,
)
from pdsim.protocols.ptx.core import Core, EndlessLoopError, Place, State
from pdsim.protocols.ptx.instructions import WINDOWS, Barrier, Instruction, Kind, Order, Scope
from pdsim.protocols.ptx.kernel import Kernel
from pdsim.protocols.ptx.launch import WARP_THREADS, Position, Shape
from pdsim.protocols.ptx.memory import AddressSpace
from pdsim.protocols.ptx.parse import Frames
from pdsim.protocols.ptx.translate import refuse

_EXITED = 1 << 24  # arrivals that a thread adds as it exits, since no barrier waits for it then
_MOST_BATCHED_STORES = 1024
_MOST_EFFECTS = 20_000
_UNINITIALISED = b"\xcd"


class Origin(NamedTuple):
    """The tag of a thread's step."""

    rank: int
    call: int
    position: Position
    frames: Frames
    orders: tuple[Order, ...]  # one for each place that is accessed
    fence: Scope  # the widest since the step before


@dataclass
class Grid:
    """One launch on one rank."""

    rank: int
    call: int
    kernel: Kernel
    shape: Shape
    parameters: Sequence[bytes]
    memory: AddressSpace
    ran: bytearray  # marks each instruction that some thread has run
    describe: Callable[[Frames], str]
    arrivals: dict[tuple[str, Position], Counter] = field(default_factory=dict)
    shared: list[Region] = field(default_factory=list)

    def allocate(self, protocol: Protocol[Any]) -> None:
        name = f"rank {self.rank} call {self.call}"
        self.never = protocol.counter(f"{name}: nothing")
        for position in self.shape.positions():
            for barrier in self.kernel.barriers:
                self.arrivals[barrier, position] = protocol.counter(f"{name}: {barrier} barrier")
        if size_bytes := self.kernel.space_bytes["shared"]:
            for block in range(self.shape.blocks):
                of = f"shared memory of {name} block {block}"
                self.shared.append(protocol.region(of, size_bytes, _UNINITIALISED, rank=self.rank))
        space = bytearray(self.kernel.space_bytes["param"])
        for variable, value in zip(self.kernel.entry.parameters, self.parameters, strict=True):
            start = self.kernel.offsets[variable.name]
            space[start : start + len(value)] = value
        self.constants = self.memory.constants | {WINDOWS["param"]: bytes(space)}

    def run(self, position: Position, dependency: Dependency) -> Program:
        return _Thread(self, position, dependency).run()


class _Thread:
    def __init__(self, grid: Grid, position: Position, dependency: Dependency) -> None:
        self._grid, self._position, self._dependency = grid, position, dependency
        self._core = Core(grid.kernel, grid.constants, grid.ran)
        values = grid.shape.special_registers(position)
        for name, slot in grid.kernel.specials.items():
            self._core.registers[slot] = values[name]
        self._core.fence = Scope.SYS  # the boundaries of a kernel order everything
        self._arrived: Tally[str] = Tally()
        self._has_triggered = False
        self._batch: Store | None = None  # stores of one line, with nothing between them

    def run(self) -> Program:
        core = self._core
        for _ in range(_MOST_EFFECTS):
            try:
                instruction = core.run()
            except EndlessLoopError as loop:
                yield from self._issue()
                what = f"loop that reads nothing at {self._where(loop.args[0])}"
                yield Await(what, self._grid.never, 1, tag=self._origin(loop.args[0]))
                return
            if instruction is None or instruction.kind is Kind.EXIT:
                break
            if not (yield from self._take(instruction)):
                return
        else:
            where = self._where(core.kernel.code[core.index])
            raise OutOfBudgetError(
                f"a thread took over {_MOST_EFFECTS:,} steps, the last at {where}"
            )
        yield from self._exit()

    def _take(self, instruction: Instruction) -> Steps[bool]:
        """False if the thread has crashed."""
        core, kind = self._core, instruction.kind
        if kind is not Kind.STORE or core.fence:
            yield from self._issue()
        if core.fence:
            yield self._fence(core.fence)
        if instruction.access:
            address, size_bytes = core.place(instruction.access)
            targets = self._resolve(address)
            if problem := _fault(kind, targets, address, size_bytes):
                yield from self._issue()
                yield Fail("crash", f"{self._where(instruction)}: {problem[0]}", problem[1])
                return False
            if kind is Kind.LOAD and (spin := core.kernel.spin(core.index)):
                yield from self._poll(instruction, spin)
                return True
            access = {Kind.LOAD: self._load, Kind.STORE: self._store, Kind.ATOMIC: self._update}
            yield from access[kind](instruction, targets)
        elif instruction.barrier:
            yield from self._meet(instruction, instruction.barrier)
        elif kind is Kind.TRAP:
            yield Fail("crash", f"trap at {self._where(instruction)}", "trap")
            return False
        elif kind is Kind.TRIGGER:
            yield from self._trigger()
        elif previous := self._dependency.previous:
            what = f"wait for the kernel before at {self._where(instruction)}"
            yield replace(previous, what=what, tag=self._origin(instruction))
            core.fence = Scope.SYS
        core.index += 1
        return True

    def _load(self, instruction: Instruction, targets: list[Address]) -> Program:
        assert instruction.access
        what, size_bytes = f"load at {self._where(instruction)}", instruction.access.size_bytes
        data = yield Load(what, targets[0], size_bytes, tag=self._origin(instruction))
        self._core.load(instruction.access, data)

    def _poll(self, first: Instruction, spin: frozenset[int]) -> Program:
        """A failed round of a spin changes nothing, so the round that ends it is the one step."""
        loads = {
            place: (targets[0], load)
            for place, load in self._core.polled(spin).items()
            if not _fault(Kind.LOAD, targets := self._resolve(place[0]), *place)
        }
        places = tuple((address, size_bytes) for (_, size_bytes), (address, _) in loads.items())
        origin = self._origin(first)._replace(
            orders=tuple(load.order for _, load in loads.values())
        )
        settle = cache(partial(_settle, self._core.copy(), spin, list(loads)))
        self._core.restore(
            (yield Poll(f"poll at {self._where(first)}", places, settle, tag=origin))
        )

    def _store(self, instruction: Instruction, targets: list[Address]) -> Program:
        assert instruction.access
        data, origin = self._core.stored(instruction.access), self._origin(instruction)
        batch = self._batch
        if batch and not (
            isinstance(batch.tag, Origin)
            and (batch.tag.frames, batch.tag.orders) == (origin.frames, origin.orders)
            and len(data) == len(next(iter(batch.data.values())))
            and targets[0] not in batch.data
            and len(batch.data) < _MOST_BATCHED_STORES
        ):
            yield from self._issue()
        self._batch = self._batch or Store(f"store at {self._where(instruction)}", {}, origin)
        self._batch.data.update(dict.fromkeys(targets, data))
        if instruction.order.releases:
            yield self._fence(instruction.order.scope)
            yield from self._issue()

    def _issue(self) -> Program:
        batch, self._batch = self._batch, None
        if batch:
            yield batch

    def _update(self, instruction: Instruction, targets: list[Address]) -> Program:
        core, access = self._core, instruction.access
        assert access and access.update
        update, operands = access.update, [core.registers[slot] for slot in access.values]
        origin, before = self._origin(instruction), core.copy()

        def change(old: int) -> int | None:
            new = update(old, *operands) % 2**32
            return None if new == old and _retries(before, instruction, old) else new

        is_read = not set(instruction.writes).isdisjoint(core.kernel.live(core.index + 1))
        parts = instruction.statement.opcode.split(".")
        adds = operands[0] if "add" in parts and parts[-1] != "f32" and not is_read else None
        if instruction.order.releases:
            yield self._fence(instruction.order.scope)
        what = f"atomic at {self._where(instruction)}"
        old = yield Update(what, targets[0], change, adds=adds, tag=origin)
        for slot in instruction.writes:
            core.registers[slot] = old or 0

    def _meet(self, instruction: Instruction, barrier: Barrier) -> Program:
        grid, what = self._grid, f"barrier at {self._where(instruction)}"
        members = [
            grid.arrivals[barrier.name, each] for each in self._members(instruction, barrier)
        ]
        if barrier.arrives:
            self._arrived[barrier.name] += 1
            # Another thread's later release covers this one's stores too, so they land here.
            if barrier.orders_memory:
                yield self._fence(Scope.SYS if grid.kernel.releases_to_peers else Scope.GPU)
            own, orders = grid.arrivals[barrier.name, self._position], barrier.orders_memory
            yield Signal(f"enter {what}", own, orders_memory=orders, tag=self._origin(instruction))
        if barrier.waits:
            count, origin = self._arrived[barrier.name], self._origin(instruction)
            yield Await(what, members[0], count, others=tuple(members[1:]), tag=origin)

    def _members(self, instruction: Instruction, barrier: Barrier) -> list[Position]:
        own, shape = self._position, self._grid.shape
        if barrier.name == "cluster":
            return [each for each in shape.positions() if each.cluster == own.cluster]
        threads = range(shape.threads)
        whole = -(-shape.threads // WARP_THREADS) * WARP_THREADS
        if barrier.name == "warp":
            threads = threads[own.thread // WARP_THREADS * WARP_THREADS :][:WARP_THREADS]
            whole = 2**32 - 1
        if barrier.members is not None and self._core.registers[barrier.members] % 2**32 != whole:
            refuse(instruction.statement, "a barrier for part of a block or warp is not modelled")
        return [own._replace(thread=thread) for thread in threads]

    def _trigger(self) -> Program:
        if not self._has_triggered:
            self._has_triggered = True
            yield from self._dependency.trigger()

    def _exit(self) -> Program:
        yield from self._issue()
        yield from self._trigger()
        grid, position = self._grid, self._position
        origin = Origin(grid.rank, grid.call, position, (), (), Scope.SYS)
        for barrier in grid.kernel.barriers:
            own = grid.arrivals[barrier, position]
            yield Signal("exit", own, amount=_EXITED, orders_memory=False, tag=origin)

    def _fence(self, scope: Scope) -> Fence:
        return Fence(None if scope == Scope.SYS else self._grid.rank)

    def _origin(self, instruction: Instruction) -> Origin:
        """Uses up the fence that precedes the step."""
        grid, frames = self._grid, instruction.statement.frames
        fence, self._core.fence = self._core.fence, Scope.NONE
        return Origin(grid.rank, grid.call, self._position, frames, (instruction.order,), fence)

    def _resolve(self, address: int) -> list[Address]:
        shared = self._grid.shared
        return self._grid.memory.resolve(address, shared[self._position.block] if shared else None)

    def _where(self, instruction: Instruction) -> str:
        return self._grid.describe(instruction.statement.frames)


def _fault(kind: Kind, targets: list[Address], address: int, size: int) -> tuple[str, str] | None:
    if not targets:
        return f"{size} bytes at {address:#x} are outside every allocation", "illegal address"
    if len(targets) > 1 and kind is not Kind.STORE:
        return "a multicast address takes only stores", "illegal address"
    region, offset = targets[0]
    if not 0 <= offset <= region.size_bytes - size:
        return f"{size} bytes at {targets[0]} leave its {region.size_bytes}", "illegal address"
    if offset % size:
        return f"{size} bytes at {targets[0]} are misaligned", "misaligned address"
    return None


def _settle(before: Core, spin: frozenset[int], places: list[Place], data: bytes) -> State | None:
    """Where the thread comes out of the spin if memory stays like this; None if it never does."""
    seen, start = {}, 0
    for place in places:
        seen[place], start = data[start : start + place[1]], start + place[1]
    core = before.copy()
    try:
        core.run(spin, seen)
    except EndlessLoopError:
        return None
    return core.state


def _retries(before: Core, atomic: Instruction, old: int) -> bool:
    """Whether the thread comes straight back to this atomic, unchanged, as a failed swap does."""
    core = before.copy()
    for slot in atomic.writes:
        core.registers[slot] = old
    core.index += 1
    try:
        return core.run() is atomic and core.state[:3] == before.state[:3]
    except EndlessLoopError:
        return False
