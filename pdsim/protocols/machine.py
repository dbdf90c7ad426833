"""One concrete execution of a model. Its driver decides who steps and which store lands."""

from dataclasses import dataclass, field

from pdsim.protocols.cursor import Cursor, Outcome, Part, Step
from pdsim.protocols.model import Model
from pdsim.protocols.ops import Choose, Fail

_NO_OUTCOME = Outcome(None)


@dataclass(eq=False)
class Taken:
    """A step that an actor took."""

    actor: int
    number: int  # among that actor's steps
    step: Step
    at_ns: int
    choice: int = 0
    saw: tuple["Taken | None", ...] = ()  # whose stores it read; None for the first contents
    in_flight: set[int] = field(default_factory=set)  # indices into step.parts
    outcome: Outcome = _NO_OUTCOME


@dataclass
class Landing:
    store: Taken
    parts: list[int]
    at_ns: int


class Machine:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.memory = bytearray(model.initial_memory)
        self.cursors = [Cursor(model, actor) for actor in range(len(model.names))]
        self.taken: list[list[Taken]] = [[] for _ in model.names]
        self.trace: list[Taken | Landing] = []
        self.writers: dict[int, list[Taken]] = {}  # by cell, in the order of landing
        self.now_ns = 0
        self._in_flight: dict[int, list[tuple[Taken, int]]] = {}  # by cell, in the order of issue
        self._failed = next(filter(self._has_failed, range(len(self.cursors))), None)

    @property
    def failure(self) -> tuple[int, Fail] | None:
        if self._failed is None:
            return None
        fail = self.cursors[self._failed].next
        assert isinstance(fail, Fail)
        return self._failed, fail

    def next_step(self, actor: int) -> Step | None:
        """None once the actor has finished, or any actor has failed."""
        step = self.cursors[actor].next
        return step if isinstance(step, Step) and self._failed is None else None

    def read(self, step: Step) -> bytes:
        width = self.model.cell_bytes
        return b"".join(self.memory[c * width + a : c * width + b] for c, a, b in step.reads)

    def unflushed(self, actor: int, step: Step) -> list[tuple[Taken, int]]:
        """The actor's stores that have to land before it takes `step`."""
        return [
            (store, index)
            for cell in step.flush
            for store, index in self._in_flight.get(cell, ())
            if store.actor == actor
        ]

    def try_step(self, actor: int, choice: int = 0) -> Taken | None:
        """Takes the actor's next step, unless it has none or must keep spinning."""
        step = self.next_step(actor)
        if step is None:
            return None
        for store, index in self.unflushed(actor, step):
            self.land(store, index)
        outcome = step.outcome(self.read(step))
        if outcome is None:
            return None
        saw = tuple(dict.fromkeys(self.writers.get(span.cell, [None])[-1] for span in step.reads))
        taken = Taken(actor, len(self.taken[actor]), step, self.now_ns, saw=saw, outcome=outcome)
        self.taken[actor].append(taken)
        self.trace.append(taken)
        if outcome.written is not None:
            self._write(taken, Part(step.reads[0].cell, step.reads[0].start, outcome.written))
        for index, part in enumerate(step.parts):
            taken.in_flight.add(index)
            self._in_flight.setdefault(part.cell, []).append((taken, index))
        if isinstance(step.op, Choose):
            taken.choice = choice % step.op.options
        self.cursors[actor].advance(taken.choice if isinstance(step.op, Choose) else outcome.result)
        if self._has_failed(actor):
            self._failed = actor
        return taken

    def land(self, store: Taken, index: int) -> None:
        """Lands one part of a store, after the same actor's earlier stores to those bytes."""
        if index not in store.in_flight:
            return
        part = store.step.parts[index]
        queue = self._in_flight[part.cell]
        for earlier, other in queue[: queue.index((store, index))]:
            if earlier.actor == store.actor and overlap(earlier.step.parts[other], part):
                self.land(earlier, other)
        queue.remove((store, index))
        store.in_flight.remove(index)
        self._write(store, part)
        last = self.trace[-1]
        if isinstance(last, Landing) and last.store is store:
            last.parts.append(index)
        else:
            self.trace.append(Landing(store, [index], self.now_ns))

    def _write(self, writer: Taken, part: Part) -> None:
        first = part.cell * self.model.cell_bytes + part.start
        self.memory[first : first + len(part.data)] = part.data
        self.writers.setdefault(part.cell, []).append(writer)

    def _has_failed(self, actor: int) -> bool:
        return isinstance(self.cursors[actor].next, Fail)


def overlap(first: Part, second: Part) -> bool:
    """Whether two parts in one cell share a byte."""
    return max(first.start, second.start) < min(p.start + len(p.data) for p in (first, second))
