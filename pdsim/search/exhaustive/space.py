"""The states of a model and the moves between them.

A state is an array: each actor's node, then each cell's set. A move depends only on the actor's
node and the cells that its step touches, so it is worked out once and then looked up.
"""

from array import array
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

from pdsim.protocols.cursor import OutOfBudgetError, Span, Step
from pdsim.protocols.model import Model
from pdsim.protocols.ops import Await, Choose, Fail, Signal, Store
from pdsim.search.exhaustive.automaton import Automaton
from pdsim.search.exhaustive.cells import Cells

State: TypeAlias = "array[int]"
Observation = tuple[Span, bytes]

# One read of many unsettled words would otherwise outrun every other limit.
READINGS_LIMIT = 2**16


class Move(NamedTuple):
    actor: int
    step: Step
    seen: tuple[bytes, ...]  # one for each of step.reads
    choice: int
    changes: tuple[tuple[int, int], ...]  # index into the state, and its new value
    failure: Fail | None


class _Place(NamedTuple):
    """What the search needs to know about a node."""

    step: Step | None
    indices: tuple[int, ...]  # into the state, of the cells that the step touches
    commutes: bool
    moves: dict[tuple[int, ...], tuple[Move, ...]]


class Space:
    """With `at_once`, stores land as they are issued, which leaves only the plainest orders."""

    def __init__(self, model: Model, automaton: Automaton, *, at_once: bool = False) -> None:
        self.model = model
        self.actors = range(len(model.names))
        self._automaton = automaton
        self._at_once = at_once
        self._cells = Cells()
        self._first_cell = len(self.actors)
        self._places: dict[int, _Place] = {}
        self._blockings: dict[tuple[int, ...], list[tuple[bytes, ...]]] = {}
        self._changes_kept = 0

    def start(self) -> State:
        memory, width = self.model.initial_memory, self.model.cell_bytes
        values = [memory[at : at + width] for at in range(0, len(memory), width)]
        numbers = {value: self._cells.holding(value) for value in dict.fromkeys(values)}
        return array("I", [*self._automaton.starts, *map(numbers.__getitem__, values)])

    def table_bytes(self) -> int:
        """An estimate, from sizes measured on CPython 3.11."""
        nodes = len(self._automaton.nodes) * (4000 + 30 * len(self.model.initial_memory) // 4)
        return nodes + self._changes_kept * 160 + self._cells.situations * 400

    def moves(self, state: State, actor: int) -> tuple[Move, ...]:
        place = self._place(state[actor])
        cells = tuple([state[index] for index in place.indices])
        moves = place.moves.get(cells)
        if moves is None:
            moves = place.moves[cells] = tuple(self._work_out(state, actor, place))
            self._changes_kept += 1 + sum(2 + len(move.changes) for move in moves)
        return moves

    def free_move(self, state: State, actor: int) -> Move | None:
        """A move that loses no behaviour by going first: it disables and forces nothing."""
        if self._place(state[actor]).commutes:
            return next(iter(self.moves(state, actor)), None)
        return None

    def hang(self, state: State) -> list[Observation] | None:
        """Final contents of memory, if there are any, under which nobody can move again."""
        steps = {}
        for actor in self.actors:
            place = self._place(state[actor])
            if place.step is not None:
                if not self._blocking_readings(state, actor, place):
                    return None
                steps[actor] = place
        if all(place.step and place.step.idle for place in steps.values()):
            return None
        return self._agree(state, list(steps.items()), {})

    def _place(self, number: int) -> _Place:
        place = self._places.get(number)
        if place is None:
            step = self._automaton.nodes[number].next
            if isinstance(step, Step):
                cells = {*step.flush, *(cell for cell, _, _ in (*step.reads, *step.parts))}
                indices = tuple(self._first_cell + cell for cell in sorted(cells))
                lands_late = isinstance(step.op, Store) and not self._at_once
                commutes = not step.flush and (lands_late or isinstance(step.op, Signal | Await))
                place = _Place(step, indices, commutes, {})
            else:
                place = _Place(None, (), False, {})
            self._places[number] = place
        return place

    def _work_out(self, state: State, actor: int, place: _Place) -> Iterator[Move]:
        step, cells = place.step, self._cells
        if step is None:
            return
        before = {index - self._first_cell: state[index] for index in place.indices}
        for cell in step.flush:
            before[cell] = cells.flush(before[cell], actor)
        for part in step.parts:
            before[part.cell] = cells.issue(before[part.cell], actor, part)
            if self._at_once:
                before[part.cell] = cells.flush(before[part.cell], actor)
        for seen in self._readings(step, before):
            outcome = step.outcome(b"".join(seen))
            if outcome is None:
                continue
            after = dict(before)
            for span, value in zip(step.reads, seen, strict=True):
                after[span.cell] = cells.observe(after[span.cell], span, value, outcome.written)
            changed = [(self._first_cell + cell, number) for cell, number in after.items()]
            changed = [(index, number) for index, number in changed if state[index] != number]
            chooses = isinstance(step.op, Choose)
            for choice in range(step.op.options if isinstance(step.op, Choose) else 1):
                node = self._automaton.after(state[actor], choice if chooses else outcome.result)
                following = self._automaton.nodes[node].next
                failure = following if isinstance(following, Fail) else None
                yield Move(actor, step, seen, choice, ((actor, node), *changed), failure)

    def _readings(self, step: Step, cells: dict[int, int]) -> Iterator[tuple[bytes, ...]]:
        values = [self._cells.values(cells[span.cell], span) for span in step.reads]
        if prod(map(len, values)) > READINGS_LIMIT:
            raise OutOfBudgetError(f"{step.op.what!r} can see over {READINGS_LIMIT:,} values")
        return product(*values)

    def _settled(self, state: State, step: Step) -> dict[int, int]:
        return {s.cell: self._cells.settle(state[self._first_cell + s.cell]) for s in step.reads}

    def _blocking_readings(
        self, state: State, actor: int, place: _Place
    ) -> list[tuple[bytes, ...]]:
        step = place.step
        if step is None or not step.reads:
            return []
        key = (state[actor], *[state[index] for index in place.indices])
        if key not in self._blockings:
            readings = self._readings(step, self._settled(state, step))
            self._blockings[key] = [r for r in readings if step.outcome(b"".join(r)) is None]
            self._changes_kept += 2
        return self._blockings[key]

    def _agree(
        self, state: State, waiting: list[tuple[int, _Place]], assumed: dict[int, int]
    ) -> list[Observation] | None:
        """Actors that spin on the same cell must be stopped by the same final value."""
        if not waiting:
            return []
        step = waiting[0][1].step
        assert step is not None
        cells = self._settled(state, step) | assumed
        for seen in self._readings(step, cells):
            if step.outcome(b"".join(seen)) is None:
                observed = list(zip(step.reads, seen, strict=True))
                narrowed = {s.cell: self._cells.observe(cells[s.cell], s, v) for s, v in observed}
                rest = self._agree(state, waiting[1:], assumed | narrowed)
                if rest is not None:
                    return observed + rest
        return None


def apply(state: State, move: Move) -> None:
    for index, value in move.changes:
        state[index] = value
