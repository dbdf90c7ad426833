"""Who holds each page and metadata slot, learnt by watching SGLang's allocators."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from pdsim.core.events import CACHE, Acquired, Cached, PoolReset, Released
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.hooks import after, around, before
from pdsim_backends.engines.sglang.inside.names import runs_of


class WatchedAllocator:
    """SGLang's allocators are not told whom they serve, so an owner is named afterwards."""

    def __init__(self, gate: Gate, name: str, first: int) -> None:
        self._gate, self._name, self._first = gate, name, first
        self._unclaimed: set[int] = set()
        self._last_owners: dict[int, int] = {}
        self.held: dict[int, set[int]] = {}

    def took(self, units: Iterable[int]) -> None:
        self._unclaimed.update(units)

    def claim(self, owner: int, units: Iterable[int]) -> None:
        if fresh := [unit for unit in units if unit in self._unclaimed]:
            self._unclaimed.difference_update(fresh)
            self._give(owner, fresh)
            self._gate.tell(Acquired(self._name, owner, runs_of(fresh, self._first)))

    def freed(self, units: list[int]) -> None:
        """A unit freed twice is reported twice, for the judge to find."""
        claimed = [unit for unit in units if unit not in self._unclaimed]
        self._unclaimed.difference_update(units)
        for owner, group in groupby(claimed, lambda unit: self._last_owners.get(unit, CACHE)):
            run = list(group)
            self.held.get(owner, set()).difference_update(run)
            self._gate.tell(Released(self._name, owner, runs_of(run, self._first)))

    def cache(self, rid: int, cached: set[int]) -> None:
        if units := sorted(self.held[rid] & cached):
            self.held[rid].difference_update(units)
            self._give(CACHE, units)
            self._gate.tell(Cached(rid, runs_of(units, self._first)))

    def reset(self) -> None:
        self._unclaimed.clear()
        self.held.clear()
        self._gate.tell(PoolReset(self._name))

    def _give(self, owner: int, units: list[int]) -> None:
        self.held.setdefault(owner, set()).update(units)
        self._last_owners.update(dict.fromkeys(units, owner))


def watch_pages(gate: Gate, allocator: Any) -> WatchedAllocator:
    pool = WatchedAllocator(gate, "pages", first=1)

    def alloc(original: Any, count: int) -> Any:
        if (pages := original(count)) is not None:
            pool.took(pages.tolist())
        return pages

    def free(original: Any, pages: Any) -> None:
        available = allocator.available_size()
        original(pages)
        if allocator.available_size() != available:  # or it was put off, and comes by again
            pool.freed(pages.tolist())

    around(allocator, "alloc", alloc)
    around(allocator, "free", free)
    after(allocator, "clear", pool.reset)
    return pool


def watch_slots(gate: Gate, allocator: Any) -> WatchedAllocator:
    pool = WatchedAllocator(gate, "slots", first=0)

    def alloc(original: Any) -> Any:
        if (slot := original()) is not None:
            pool.took([slot])
        return slot

    around(allocator, "alloc", alloc)
    before(allocator, "free", lambda slot: pool.freed([slot]))
    return pool
