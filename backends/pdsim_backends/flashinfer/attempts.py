"""Who is held back in each attempt on the card, where no order can be forced step by step."""

from itertools import product
from typing import NamedTuple

from pdsim.protocols.flashinfer.families import Family
from pdsim.protocols.flashinfer.source import Source
from pdsim.protocols.ptx.launch import WARP_THREADS
from pdsim_backends.flashinfer.guard import stall_points
from pdsim_backends.flashinfer.ranks import NO_STALL, Stall

_MOST_LATE_RANKS = 40


class Lateness(NamedTuple):
    rank: int | None = None
    call: int | None = None  # None: for the set-up and for every call
    stall: Stall = NO_STALL  # inside each of the rank's kernels, in place of a late start

    def describe(self, source: Source) -> str:
        line, from_block, from_thread = self.stall
        if self.rank is None:
            return "no rank late"
        if line:
            who = "later blocks" if from_block else "later warps" if from_thread else "threads"
            return f"the {who} of rank {self.rank} stalled before {source.describe(line)}"
        when = "everything" if self.call is None else f"call {self.call}"
        return f"rank {self.rank} late for {when}"


def late_ranks(family: Family) -> list[Lateness]:
    ranks = range(family.keys.ranks)
    by_call = (Lateness(rank, call.number) for call in family.calls for rank in ranks)
    return [*map(Lateness, ranks), Lateness(), *by_call][:_MOST_LATE_RANKS]


def stalled_threads(family: Family) -> list[Lateness]:
    """On the first and the last rank: all threads, all but a block, and all but a warp of each."""
    lines = dict.fromkeys(
        line for call in family.calls for line in stall_points(family.entry(call))
    )
    shapes = list(map(family.shape, family.calls))
    groups = [(0, 0)]
    groups += [(1, 0)] * any(shape.blocks > 1 for shape in shapes)
    groups += [(0, WARP_THREADS)] * any(shape.threads > WARP_THREADS for shape in shapes)
    return [
        Lateness(rank, stall=Stall(line, *group))
        for rank, group, line in product((0, family.keys.ranks - 1), groups, lines)
    ]
