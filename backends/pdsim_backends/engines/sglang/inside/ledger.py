"""Who holds each page and metadata slot, learnt by watching SGLang's allocators."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from pdsim.core.events import CACHE, Acquired, Cached, PoolReset, Released
from pdsim_backends.engines.inside.hooks import after, around, before
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.names import runs_of


class WatchedAllocator:
    """SGLang's allocators are not told whom they serve, so an owner is named afterwards."""

    def __init__(self, gate: Gate, name: str, first: int) -> None:
        self._gate, self._name, self._first = gate, name, first
        self.unclaimed: set[int] = set()
        self._last_owners: dict[int, int] = {}
        self.held: dict[int, set[int]] = {}

    def took(self, units: Iterable[int]) -> None:
        self.unclaimed.update(units)

    def claim(self, owner: int, units: Iterable[int]) -> None:
        if fresh := [unit for unit in units if unit in self.unclaimed]:
            self.unclaimed.difference_update(fresh)
            self._give(owner, fresh)
            self._gate.tell(Acquired(self._name, owner, runs_of(fresh, self._first)))

    def freed(self, units: list[int]) -> None:
        """A unit freed twice is reported twice, for the judge to find."""
        claimed = [unit for unit in units if unit not in self.unclaimed]
        self.unclaimed.difference_update(units)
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
        self.unclaimed.clear()
        self.held.clear()
        self._gate.tell(PoolReset(self._name))

    def _give(self, owner: int, units: list[int]) -> None:
        self.held.setdefault(owner, set()).update(units)
        self._last_owners.update(dict.fromkeys(units, owner))


def watch_pages(gate: Gate, allocator: Any) -> WatchedAllocator:
    pool, size = WatchedAllocator(gate, "pages", first=1), allocator.page_size

    def alloc(original: Any, *args: Any, **kwargs: Any) -> Any:
        if (slots := original(*args, **kwargs)) is not None:
            # A slot in the middle of a page is on a page that was taken before.
            pool.took(slot // size for slot in slots.tolist() if not slot % size)
        return slots

    def free(original: Any, pages: Any) -> None:
        available = allocator.available_size()
        original(pages)
        if allocator.available_size() != available:  # or it was put off, and comes by again
            pool.freed(pages.tolist())

    def release(*runs: Any) -> None:
        pool.freed([page for pages in runs for page in pages.tolist()])

    if hasattr(allocator, "_release_page_ids") or size > 1:
        before(allocator, "_release_page_ids", release)
    else:
        around(allocator, "free", free)
    for name in ("alloc", "alloc_extend", "alloc_decode"):
        around(allocator, name, alloc)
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
