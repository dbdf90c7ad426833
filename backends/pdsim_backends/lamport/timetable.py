"""The order of a simulated run, as a turn for each access that the real kernels make."""

from array import array

from pdsim.protocols.kernels import Tag
from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES

# As in lamport.cu.
_MOST_FORCED_BLOCKS = 8
_WORDS_PER_SLOT = PACKET_BYTES // WORD_BYTES


def table_entries(ranks: int, total_slots: int) -> int:
    return (ranks + 2) * total_slots * _WORDS_PER_SLOT + _MOST_FORCED_BLOCKS + 1


class Timetable:
    """A store's turn is that of its landing. What the run never reached comes after everything."""

    def __init__(self, machine: Machine, ranks: int, total_slots: int) -> None:
        self.turns = len(machine.trace) + 1
        self.fills: dict[int, dict[int, int]] = {}  # by rank, then by the step's number
        self._model = machine.model
        self._ranks = ranks
        self._row_entries = total_slots * _WORDS_PER_SLOT
        self._tables: dict[tuple[int, int], array[int]] = {}
        for turn, event in enumerate(machine.trace):
            if isinstance(event, Taken):
                self._place(event, [span.cell for span in event.step.reads], turn)
            else:
                self._place(
                    event.store, [event.store.step.parts[i].cell for i in event.parts], turn
                )

    def table(self, rank: int, call: int) -> "array[int]":
        if (rank, call) not in self._tables:
            accesses = array("I", [self.turns]) * ((self._ranks + 2) * self._row_entries)
            # Control words that only one block touches are no steps of the run, and need no turn.
            accesses.extend([0] * (_MOST_FORCED_BLOCKS + 1))
            self._tables[rank, call] = accesses
        return self._tables[rank, call]

    def _place(self, taken: Taken, cells: list[int], turn: int) -> None:
        tag = getattr(taken.step.op, "tag", None)
        if not cells or not isinstance(tag, Tag):
            return
        table = self.table(tag.rank, tag.call)
        control = (self._ranks + 2) * self._row_entries
        if tag.kind == "fill":
            self.fills.setdefault(tag.rank, {})[taken.number] = turn
        elif tag.kind in ("begin", "advance"):
            table[control + (tag.block if tag.kind == "begin" else _MOST_FORCED_BLOCKS)] = turn
        elif tag.kind in ("push", "clear", "poll"):
            for region, offset_bytes in map(self._model.locate, cells):
                row = {"push": region.rank or 0, "clear": self._ranks, "poll": self._ranks + 1}
                first = row[tag.kind] * self._row_entries + offset_bytes // WORD_BYTES
                for word in range(self._model.cell_bytes // WORD_BYTES):
                    table[first + word] = turn
