"""SGLang's page allocator, which decides whose pages a late write lands in."""

from collections.abc import Callable

from pdsim.core.events import Acquired, Event, PoolReset, Released
from pdsim.core.pages import Pages, cut, join
from pdsim.engine.pools import PoolExhausted
from pdsim.patches import PagePool


class SortingPool(PagePool):
    """Freed pages are set aside until the others run short, and then all are sorted."""

    _ready: Pages
    _ready_count: int
    _set_aside: list[tuple[int, int]]

    def __init__(self, name: str, size: int, emit: Callable[[Event], None]) -> None:
        super().__init__(name, size, emit)
        self._refill()

    def take(self, owner: int, count: int) -> Pages:
        if count > self.free:
            raise PoolExhausted(f"{count} {self.name} wanted, {self.free} free")
        if not count:
            return ()
        self.prepare(count)
        runs, self._ready = cut(self._ready, 0, count), cut(self._ready, count, self._ready_count)
        self._ready_count -= count
        self.free -= count
        self._emit(Acquired(self.name, owner, runs))
        return runs

    def prepare(self, count: int) -> None:
        """SGLang takes a whole batch's pages in one call, and sorts if that call runs short."""
        if count > self._ready_count:
            merged: list[tuple[int, int]] = []
            for run in sorted([*self._ready, *self._set_aside]):
                merged[-1:] = join(tuple(merged[-1:]), (run,))
            self._ready, self._ready_count, self._set_aside = tuple(merged), self.free, []

    def give(self, owner: int, runs: Pages) -> None:
        if runs:
            self._emit(Released(self.name, owner, runs))
            self._set_aside += runs
            self.free += sum(count for _, count in runs)

    def reset(self) -> None:
        self._emit(PoolReset(self.name))
        self._refill()

    def _refill(self) -> None:
        self.free = self._ready_count = self.size
        self._ready = ((0, self.size),)
        self._set_aside = []


def prepare(pool: PagePool, count: int) -> None:
    if isinstance(pool, SortingPool):
        pool.prepare(count)
