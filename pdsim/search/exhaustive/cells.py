"""A memory cell as the set of everything that it might hold by now.

Stores to different cells land independently, so the landings need not be interleaved with
anything. A cell stands for all its possible situations at once, and only a read splits the set.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pdsim.protocols.cursor import Part, Span
from pdsim.protocols.machine import overlap


class Flight(NamedTuple):
    actor: int
    part: Part
    origin: tuple[int, int] | None = None  # the step's number and the part's index, in a witness


class Situation(NamedTuple):
    value: bytes
    flights: tuple[Flight, ...] = ()  # by actor, then in the order of issue

    def issue(self, flight: Flight) -> "Situation":
        flights = sorted((*self.flights, flight), key=lambda each: each.actor)
        return Situation(self.value, tuple(flights))

    def write(self, start: int, data: bytes) -> "Situation":
        return Situation(self.value[:start] + data + self.value[start + len(data) :], self.flights)

    def holds_none_of(self, actor: int) -> bool:
        return all(flight.actor != actor for flight in self.flights)

    def landings(self) -> Iterator[tuple[Flight, "Situation"]]:
        """One actor's stores to the same bytes keep their order; nothing else does."""
        for index, flight in enumerate(self.flights):
            before, after = self.flights[:index], self.flights[index + 1 :]
            if not any(f.actor == flight.actor and overlap(f.part, flight.part) for f in before):
                landed = Situation(self.value, before + after)
                yield flight, landed.write(flight.part.start, flight.part.data)


class Cells:
    """Numbers each set of situations. A set always includes whatever further landings lead to."""

    def __init__(self) -> None:
        self._sets: list[frozenset[Situation]] = []
        self._numbers: dict[frozenset[Situation], int] = {}
        self.situations = 0

    def holding(self, value: bytes) -> int:
        return self._close([Situation(value)])

    def issue(self, cell: int, actor: int, part: Part) -> int:
        flight = Flight(actor, part._replace(cell=0))  # equal contents share a number
        return self._close(situation.issue(flight) for situation in self._sets[cell])

    def flush(self, cell: int, actor: int) -> int:
        return self._close(s for s in self._sets[cell] if s.holds_none_of(actor))

    def settle(self, cell: int) -> int:
        """Once everything has landed."""
        return self._close(s for s in self._sets[cell] if not s.flights)

    def values(self, cell: int, span: Span) -> list[bytes]:
        return sorted({s.value[span.start : span.stop] for s in self._sets[cell]})

    def observe(self, cell: int, span: Span, seen: bytes, written: bytes | None = None) -> int:
        """After a read that saw `seen`, and an atomic's write in the same instant."""
        kept = (s for s in self._sets[cell] if s.value[span.start : span.stop] == seen)
        return self._close(s if written is None else s.write(span.start, written) for s in kept)

    def _close(self, situations: Iterable[Situation]) -> int:
        found = set(situations)
        unexplored = list(found)
        while unexplored:
            for _, landed in unexplored.pop().landings():
                if landed not in found:
                    found.add(landed)
                    unexplored.append(landed)
        closed = frozenset(found)
        if closed not in self._numbers:
            self._numbers[closed] = len(self._sets)
            self._sets.append(closed)
            self.situations += len(closed)
        return self._numbers[closed]
