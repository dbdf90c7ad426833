"""One-sided writes, for both transfer engines: whose each is, and when and whether it lands."""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

from pdsim_backends.engines.sglang.inside.gate import Gate, strand_here
from pdsim_backends.engines.sglang.names import rid_of_room, units_at
from pdsim_backends.engines.sglang.wire import Bound, Buffers, Park, Write, Wrote

Pieces = list[tuple[int, int, int]]  # source address, target address and length


def dequeue(original: Any, queue: object) -> Any:
    """A transfer thread's writes are those of the chunk that it last took."""
    chunk, strand = original(queue), strand_here()
    strand.rid, strand.last_write = rid_of_room(chunk.room) if chunk else -1, None
    return chunk


class Writes:
    pages: Buffers
    slots: Buffers

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._regions: list[tuple[int, int]] = []

    def open_session(self, session: str) -> None:
        self._gate.host[Writes, session] = self._regions
        self._gate.tell(Bound(session))

    def register(self, regions: Iterable[tuple[int, int]]) -> None:
        self._regions += regions
        self._regions.sort()

    def part_of(self, pieces: Pieces) -> Literal["kv", "metadata"]:
        return "kv" if units_at(self.pages, [(pieces[0][0], 1)]) else "metadata"

    def make(self, rid: int, session: str, pieces: Pieces, real: Callable[[], bool]) -> bool:
        """Waits until the write would land, and then makes it."""
        part = self.part_of(pieces)
        pool = self.pages if part == "kv" else self.slots
        source = units_at(pool, [(start, size) for start, _, size in pieces])
        wait = Write(rid, session, part, source, [(start, size) for _, start, size in pieces])
        resume = self._gate.wait(wait)
        ok = resume.ok and self.land(session, pieces, real)
        if (delay_ns := resume.lands_in_ns) is not None:
            self._gate.spawn(
                "late write", partial(self._land_late, delay_ns, session, pieces, real)
            )
        self._gate.tell(Wrote(ok))
        return ok

    def land(self, session: str, pieces: Pieces, real: Callable[[], bool]) -> bool:
        if self._gate.spec.is_real:
            return real()
        theirs = self._gate.host[Writes, session]
        for source, target, size in pieces:
            if not (_is_within(self._regions, source, size) and _is_within(theirs, target, size)):
                return False
            ctypes.memmove(target, source, size)
        return True

    def _land_late(
        self, delay_ns: int, session: str, pieces: Pieces, real: Callable[[], bool]
    ) -> None:
        self._gate.wait(Park(delay_ns))
        if self.probe(session):
            self.land(session, pieces, real)

    def probe(self, session: str) -> bool:
        return self._gate.wait(Write(-1, session, "probe", (), [])).ok

    def close(self) -> None:
        self._regions.clear()  # the memory is about to go


def _is_within(regions: list[tuple[int, int]], start: int, size: int) -> bool:
    index = bisect_right(regions, (start + 1, 0)) - 1
    return index >= 0 and start + size <= sum(regions[index])
