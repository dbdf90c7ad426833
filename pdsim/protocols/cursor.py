"""Turns an actor's generator into a sequence of steps over memory cells.

A fence is no step of its own. Nobody can tell when it finished except by what the actor does next,
so it becomes that step's `flush`. Private memory is served here and costs no step either.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from pdsim.core.errors import InputError
from pdsim.protocols.model import Model
from pdsim.protocols.ops import (
    PACKET_BYTES,
    WORD_BYTES,
    Action,
    Address,
    Await,
    Choose,
    Fail,
    Fence,
    Forget,
    Load,
    Poll,
    Region,
    Signal,
    Store,
    Update,
    number,
    word,
)

# A program that spins by itself, instead of with `until`, has no end.
OPERATIONS_LIMIT = 1_000_000


class OutOfBudgetError(Exception):
    """A limit was reached, so the verdict is `inconclusive`. The message says which."""


class Span(NamedTuple):
    cell: int
    start: int
    stop: int


class Part(NamedTuple):
    """The share of a store that falls in one cell."""

    cell: int
    start: int
    data: bytes


class Outcome(NamedTuple):
    result: Any  # what the program gets back
    written: bytes | None = None  # by an atomic


@dataclass(frozen=True, slots=True)
class Step:
    op: Action
    flush: tuple[int, ...]  # cells where the actor's own stores must have landed first
    reads: tuple[Span, ...] = ()
    parts: tuple[Part, ...] = ()

    def outcome(self, data: bytes) -> Outcome | None:
        """What comes of reading `data`; None if the actor keeps spinning."""
        match self.op:
            case Load(until=until):
                return Outcome(data) if until is None or until(data) else None
            case Poll(settle=settle):
                settled = settle(data)
                return None if settled is None else Outcome(settled)
            case Update(change=change, adds=adds):
                changed = change(number(data))
                old = number(data) if adds is None else None
                return None if changed is None else Outcome(old, word(changed))
            case Signal(amount=amount):
                return Outcome(None, word(number(data) + amount))
            case Await(count=count):
                least = min(memoryview(data).cast("I"))
                return Outcome(None) if least >= count else None
        return Outcome(None)

    @property
    def idle(self) -> bool:
        return isinstance(self.op, Await) and self.op.idle


class Cursor:
    """One actor, paused before `next`: a step, a failure, or None when it has finished."""

    def __init__(self, model: Model, actor: int) -> None:
        self._model = model
        self._name = model.names[actor]
        self._program = model.programs[actor]()
        self._operations = 0
        self._in_flight: dict[int, int | None] = {}  # cell: the rank that holds it
        self._fenced: set[int] = set()
        self._private: dict[Region, bytearray] = {}
        self._forgotten: set[Hashable] = set()
        self.next: Step | Fail | None = None
        self.identity: Hashable = None  # set when equal to any other cursor with the same value
        self.advance(None)

    def advance(self, result: Any) -> None:
        self.identity = None
        while True:
            try:
                op = self._resume(result)
            except StopIteration:
                self.next = None
                self.identity = "finished"
                return
            result = None
            if isinstance(op, Fence):
                self._fence(op.rank)
            elif isinstance(op, Forget):
                self._forget(op.key)
            elif isinstance(op, Fail):
                if op.verdict not in self._model.keys.ignore:
                    self.next = op
                    return
            elif fault := self._fault(op):
                self.next = None if "crash" in self._model.keys.ignore else fault
                return
            elif self._is_private(op):
                result = self._serve_privately(op)
            else:
                self.next = self._step(op)
                return

    def stack(self) -> tuple[str, ...]:
        lines = []
        program: Any = self._program
        while getattr(program, "gi_frame", None):
            code = program.gi_code
            file = PurePath(code.co_filename).name
            lines.append(f"{file}:{program.gi_frame.f_lineno} in {code.co_name}")
            program = program.gi_yieldfrom
        return tuple(lines)

    def _resume(self, result: Any) -> Action | Fence | Fail | Forget:
        self._operations += 1
        if self._operations > OPERATIONS_LIMIT:
            raise OutOfBudgetError(f"{self._name} took over {OPERATIONS_LIMIT:,} steps")
        op = self._program.send(result)
        if not isinstance(op, Action | Fence | Fail | Forget):
            raise InputError(
                f"{self._name} yielded {op!r} at {self.stack()[-1]}; yield an operation from "
                "pdsim.protocols.ops, and call a helper with `yield from`"
            )
        return op

    def _fence(self, rank: int | None) -> None:
        cells = [cell for cell, holder in self._in_flight.items() if rank in (None, holder)]
        self._fenced.update(cells)
        for cell in cells:
            del self._in_flight[cell]

    def _forget(self, key: Hashable) -> None:
        if key in self._forgotten:
            raise InputError(f"{self._name} passed Forget({key!r}) twice; add the round to the key")
        self._forgotten.add(key)
        private = frozenset((region, bytes(data)) for region, data in self._private.items())
        self.identity = (key, frozenset(self._in_flight), frozenset(self._fenced), private)

    def _fault(self, op: Action) -> Fail | None:
        for address, size_bytes in _accesses(op):
            region, offset = address
            if offset < 0 or offset + size_bytes > region.size_bytes:
                what = f"{op.what}: {size_bytes} bytes at {address} leave its {region.size_bytes}"
                return Fail("crash", what, "illegal address")
            if offset % self._alignment(op, region, size_bytes):
                what = f"{op.what}: {size_bytes} bytes at {address} are misaligned"
                return Fail("crash", what, "misaligned address")
        return None

    def _alignment(self, op: Action, region: Region, size_bytes: int) -> int:
        """Other sizes stand for several instructions, as in a fill."""
        if isinstance(op, Update):
            return WORD_BYTES
        one_instruction = (PACKET_BYTES,) if region.rank is None else (2, 4, 8, PACKET_BYTES)
        checked = self._model.protocol.checks_alignment and size_bytes in one_instruction
        return size_bytes if checked else 1

    def _is_private(self, op: Action) -> bool:
        owners = {address.region.private_to for address, _ in _accesses(op)}
        if owners <= {None}:
            return False
        plain = isinstance(op, Store) or (isinstance(op, Load) and op.until is None)
        if owners != {self._name} or not plain:
            raise InputError(
                f"{self._name}: {op.what!r} needs shared memory; a private region takes only its "
                "own actor's plain loads and stores"
            )
        return True

    def _serve_privately(self, op: Action) -> bytes | None:
        result = None
        for address, size_bytes in _accesses(op):
            region, offset = address
            memory = self._private.setdefault(region, bytearray(region.filled(region.pattern)))
            if isinstance(op, Store):
                memory[offset : offset + size_bytes] = op.data[address]
            else:
                result = bytes(memory[offset : offset + size_bytes])
        return result

    def _step(self, op: Action) -> Step:
        if self._model.keys.memory_model == "sc":
            self._fence(None)
        reads: list[Span] = []
        parts: list[Part] = []
        for address, size_bytes in _accesses(op):
            done = 0
            for span in self._spans(address, size_bytes):
                if isinstance(op, Store):
                    width = span.stop - span.start
                    parts.append(Part(span.cell, span.start, op.data[address][done : done + width]))
                    self._in_flight[span.cell] = address.region.rank
                    done += width
                else:
                    reads.append(span)
                    if span.cell in self._in_flight:  # an actor sees its own stores
                        self._fenced.add(span.cell)
                        del self._in_flight[span.cell]
        flush = tuple(sorted(self._fenced))
        self._fenced.clear()
        return Step(op, flush, tuple(reads), tuple(parts))

    def _spans(self, address: Address, size_bytes: int) -> Iterator[Span]:
        width = self._model.cell_bytes
        first = address.region.start + address.offset_bytes
        stop = first + size_bytes
        for cell in range(first // width, -(-stop // width)):
            yield Span(cell, max(first - cell * width, 0), min(stop - cell * width, width))


def _accesses(op: Action) -> list[tuple[Address, int]]:
    match op:
        case Store():
            return [(address, len(data)) for address, data in op.data.items()]
        case Load():
            return [(op.address, op.size_bytes)]
        case Poll():
            return list(op.places)
        case Update():
            return [(op.address, WORD_BYTES)]
        case Signal():
            return [(op.counter.address, WORD_BYTES)]
        case Await():
            return [(counter.address, WORD_BYTES) for counter in (op.counter, *op.others)]
        case Choose():
            return []
