"""Decides from one run whether every order of a protocol gives each step the same result.

It works out what must precede each step in any order: the actor's earlier steps, the stores that it
fenced, and the writes without which its spin cannot end. That leaves a range of writes that each
read could see. If all of them give the result of this run, and the last of them ends the spin, then
by induction over time no order can be the first to differ. Whatever does not is a race.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import combinations, groupby, islice, pairwise, product
from math import prod

from pdsim.protocols.history import History, Look, Write, reading
from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.ops import Await, Choose, Signal, Update

Event = tuple[int, int, int | None]  # an actor, its step's number, and which part of it lands
Order = tuple[tuple[Event, Event], ...]  # the first of each pair comes before the second

# Beyond this, only readings that differ from the run's in one or two words are tried.
MOST_READINGS = 256
_RACES_PER_READ = 3


@dataclass(frozen=True)
class Race:
    what: str
    order: Order  # that would settle it the other way


class Races:
    def __init__(self, machine: Machine) -> None:
        self._history = history = History(machine)
        self.is_approximate = False
        self._bits: dict[Taken | Write, int] = {}
        for taken in history.steps:
            self._bits[taken] = bit = 1 << len(self._bits)
            for write in history.writes[taken]:
                self._bits[write] = bit if write.part is None else 1 << len(self._bits)
        # Neighbours that may swap without changing the word's values: equal stores, or equal adds.
        self._runs: dict[Write, range] = {}
        for writes in history.words.values():
            for _, run in groupby(range(len(writes)), key=[*map(_effect, writes)].__getitem__):
                indices = list(run)
                self._runs |= {writes[at]: range(indices[0], indices[-1] + 1) for at in indices}
        self._unsure: set[Taken] = set()  # spins that more than one set of writes can end
        while True:
            self._trace_pasts()
            self.found = list(self._unordered_writes())
            unsure = len(self._unsure)
            for taken in history.steps:
                self.found += islice(self._judge(taken), _RACES_PER_READ)
            if unsure == len(self._unsure):
                return

    def _trace_pasts(self) -> None:
        """Gives each step and each landing the set of events that precede it in every order."""
        self._pasts: dict[Taken | Write, int] = {}
        self._ranges: dict[Taken, list[tuple[int, int]]] = {}  # by word: known, and needed
        pasts, latest = self._pasts, dict[int, int]()
        own: dict[tuple[int, int], list[Write]] = {}  # stores, by actor and cell
        for taken in self._history.steps:
            past = latest.get(taken.actor, 0) | self._bits[taken]
            for cell in taken.step.flush:
                for write in own.pop((taken.actor, cell), ()):
                    past |= pasts[write]
            ranges = self._ranges[taken] = []
            for word, look in enumerate(self._looks(taken)):
                needed = known = self._landed(look, past)
                if known < look.seen and taken not in self._unsure:
                    needed = self._needed(taken, word, known)
                ranges.append((known, needed))
            for look, (known, needed) in zip(self._looks(taken), ranges, strict=True):
                for write in self._run_up_to(look, needed) if needed > known else ():
                    past |= pasts[write]
            pasts[taken] = latest[taken.actor] = past
            for write in self._history.writes[taken]:
                pasts[write] = past | self._bits[write]
                if write.part is not None:
                    cell = taken.step.parts[write.part].cell
                    earlier = own.setdefault((taken.actor, cell), [])
                    for other in earlier:
                        if self._is_overwritten(other, write):
                            pasts[write] |= pasts[other]
                    earlier.append(write)

    def _is_overwritten(self, first: Write, second: Write) -> bool:
        stop = min(each.start + len(each.data) for each in (first, second))
        return first.word == second.word and max(first.start, second.start) < stop

    def _looks(self, taken: Taken) -> list[Look]:
        """An add whose old value is not used reads nothing."""
        return [] if _amount(taken) is not None else self._history.looks[taken]

    def _needed(self, taken: Taken, word: int, known: int) -> int:
        if isinstance(op := taken.step.op, Await):
            look = self._history.looks[taken][word]
            counts = (
                int.from_bytes(look.value(at), "little") for at in range(known, look.seen + 1)
            )
            return next(at for at, count in enumerate(counts, known) if count >= op.count)
        return self._history.first_that_passes(taken, word, known)

    def _landed(self, look: Look, past: int) -> int:
        """How many writes are sure to have landed."""
        for index in range(look.seen, 0, -1):
            if past & self._bits[write := look.writes[index]]:
                run = self._run_up_to(look, index)
                return self._runs[write].start - 1 + sum(bool(past & self._bits[w]) for w in run)
        return 0

    def _run_up_to(self, look: Look, index: int) -> list[Write]:
        return look.writes[self._runs[look.writes[index]].start : index + 1]

    def _precedes(self, first: Taken | Write, second: Write) -> bool:
        return bool(self._pasts[second] & self._bits[first])

    def _unordered_writes(self) -> Iterator[Race]:
        for writes in self._history.words.values():
            for before, after in pairwise(dict.fromkeys(map(self._runs.__getitem__, writes[1:]))):
                for first, second in product(
                    writes[before.start : before.stop], writes[after.start : after.stop]
                ):
                    if not self._precedes(first, second):
                        what = f"{_name(first)} may land after {_name(second)}"
                        yield Race(what, ((_landing(second), _landing(first)),))

    def _judge(self, taken: Taken) -> Iterator[Race]:
        if isinstance(taken.step.op, Choose):
            yield Race(f"{taken.step.op.what} may go another way", ())
        looks, ranges = self._looks(taken), self._ranges[taken]
        lasts = []  # by word: the last write that can land first
        for look, (known, needed) in zip(looks, ranges, strict=True):
            later = look.writes[look.seen + 1 :]
            lasts.append(look.seen + sum(not self._precedes(taken, write) for write in later))
            if needed > known and self._has_rivals(taken, look, needed):
                self._unsure.add(taken)
        if not looks or isinstance(taken.step.op, Await):  # counters only rise
            return
        spans = [range(known, last + 1) for (known, _), last in zip(ranges, lasts, strict=True)]
        for options in self._readings(looks, spans):
            outcome = taken.step.outcome(reading(looks, [each[0] for each in options]))
            if outcome is None:
                indices = [each[-1] for each in options]
                if all(at >= look.seen for at, look in zip(indices, looks, strict=True)):
                    yield self._race(taken, indices, spans, "may never end after")
            elif outcome != taken.outcome:
                yield self._race(taken, [each[0] for each in options], spans, "may also see")
            elif any(each[0] < need for each, (_, need) in zip(options, ranges, strict=True)):
                self._unsure.add(taken)

    def _has_rivals(self, taken: Taken, look: Look, needed: int) -> bool:
        """Whether an equal write could end the spin in place of one that it is said to need."""
        rivals = look.writes[needed + 1 : self._runs[look.writes[needed]].stop]
        return any(
            not self._precedes(taken, rival)
            and not all(self._precedes(write, rival) for write in self._run_up_to(look, needed))
            for rival in rivals
        )

    def _readings(self, looks: list[Look], spans: list[range]) -> Iterator[list[list[int]]]:
        """Each word's value as the writes that give it. The fewest changes come first."""
        actual, others = [], {}
        for word, (look, span) in enumerate(zip(looks, spans, strict=True)):
            by_value: dict[bytes, list[int]] = {}
            for index in span:
                by_value.setdefault(look.value(index), []).append(index)
            actual.append(by_value.pop(look.value(look.seen)))
            if by_value:
                others[word] = list(by_value.values())
        is_small = prod(1 + len(each) for each in others.values()) <= MOST_READINGS
        self.is_approximate |= not is_small
        for changes in range(len(others) + 1 if is_small else 3):
            for words in combinations(others, changes):
                for values in product(*map(others.__getitem__, words)):
                    changed = dict(zip(words, values, strict=True))
                    yield [changed.get(word, same) for word, same in enumerate(actual)]

    def _race(self, taken: Taken, indices: list[int], spans: list[range], how: str) -> Race:
        read: Event = taken.actor, taken.number, None
        order: list[tuple[Event, Event]] = []
        other = ""
        for look, index, span in zip(self._looks(taken), indices, spans, strict=True):
            for at in span[1:]:
                landing = _landing(look.writes[at])
                order.append((landing, read) if at <= index else (read, landing))
            if look.value(index) != look.value(look.seen):
                other = other or _name(look.writes[index])
        return Race(f"{taken.step.op.what} {how} {other}", tuple(dict.fromkeys(order)))


def _amount(taken: Taken) -> int | None:
    op = taken.step.op
    return op.amount if isinstance(op, Signal) else op.adds if isinstance(op, Update) else None


def _effect(write: Write) -> Hashable:
    if write.part is not None:
        return write.start, write.data
    return write if write.step is None or _amount(write.step) is None else _amount(write.step)


def _landing(write: Write) -> Event:
    assert write.step
    return write.step.actor, write.step.number, write.part


def _name(write: Write) -> str:
    return write.step.step.op.what if write.step else "the first contents"
