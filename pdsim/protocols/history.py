"""A run by word of memory: the writes in the order in which they landed, and what each read saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdsim.protocols.cursor import Part
from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.ops import WORD_BYTES


@dataclass(slots=True, eq=False)
class Write:
    word: int
    step: Taken | None  # None: the word's first contents
    part: int | None  # of a store; an atomic has none
    start: int  # within the word
    data: bytes
    value: bytes  # of the whole word afterwards


class Look(NamedTuple):
    """A step's read of one word."""

    writes: list[Write]  # all that the word has in the run
    seen: int  # the index of the last that had landed
    start: int
    stop: int

    def value(self, index: int) -> bytes:
        return self.writes[index].value[self.start : self.stop]


class History:
    """Words that nobody reads are left out."""

    def __init__(self, machine: Machine) -> None:
        self._model = machine.model
        self.steps = [event for event in machine.trace if isinstance(event, Taken)]
        self.words: dict[int, list[Write]] = {}
        self.looks: dict[Taken, list[Look]] = {}
        self.writes: dict[Taken, list[Write]] = {step: [] for step in self.steps}
        read = {span.cell for taken in self.steps for span in taken.step.reads}
        for event in machine.trace:
            if isinstance(event, Taken):
                self.looks[event] = [
                    Look(self._word(word), len(self._word(word)) - 1, start, stop)
                    for span in event.step.reads
                    for word, start, stop in self._cut(*span)
                ]
                if (written := event.outcome.written) is not None:
                    self._write(event, None, Part(*event.step.reads[0][:2], written))
            else:
                for index in event.parts:
                    if (part := event.store.step.parts[index]).cell in read:
                        self._write(event.store, index, part)

    def first_that_passes(self, taken: Taken, word: int, least: int) -> int:
        """The earliest write to one word, from `least` on, that would have let the step go on."""
        looks = self.looks[taken]
        seen = looks[word].seen
        for index in range(least, seen):
            indices = [index if at == word else look.seen for at, look in enumerate(looks)]
            if taken.step.outcome(reading(looks, indices)) is not None:
                return index
        return seen

    def _write(self, step: Taken, index: int | None, part: Part) -> None:
        done = 0
        for word, start, stop in self._cut(part.cell, part.start, part.start + len(part.data)):
            writes, data = self._word(word), part.data[done : done + stop - start]
            old = writes[-1].value
            writes.append(Write(word, step, index, start, data, old[:start] + data + old[stop:]))
            self.writes[step].append(writes[-1])
            done += stop - start

    def _word(self, word: int) -> list[Write]:
        if word not in self.words:
            value = self._model.initial_memory[word * WORD_BYTES : (word + 1) * WORD_BYTES]
            self.words[word] = [Write(word, None, None, 0, value, value)]
        return self.words[word]

    def _cut(self, cell: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        first = cell * self._model.cell_bytes // WORD_BYTES
        for word in range(start // WORD_BYTES, -(-stop // WORD_BYTES)):
            at = word * WORD_BYTES
            yield first + word, max(start - at, 0), min(stop - at, WORD_BYTES)


def reading(looks: Sequence[Look], indices: Sequence[int]) -> bytes:
    """What a step reads if each of its words holds the write with that index."""
    return b"".join(map(Look.value, looks, indices))
