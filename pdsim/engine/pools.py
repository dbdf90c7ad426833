"""Allocators. Each records what it hands out, which is how the judge knows who owns what."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

from pdsim.core.events import Acquired, Event, PoolReset, Released
from pdsim.core.pages import Pages


class PoolExhausted(Exception):
    """The caller's arithmetic promised more than the pool has."""


class PagePool:
    """Hands out the lowest run that fits, so that transfers have few pieces.

    `room` is how many page numbers it may choose from, if that is more than its pages.
    """

    def __init__(
        self, name: str, size: int, emit: Callable[[Event], None], first: int = 0, room: int = 0
    ) -> None:
        self.name = name
        self.size = size
        self.free = size
        self._emit = emit
        self._first = first
        self._room = room or size
        self._starts = [first]
        self._counts = [self._room]

    def take(self, owner: int, count: int) -> Pages:
        if count > self.free:
            raise PoolExhausted(f"{count} {self.name} wanted, {self.free} free")
        if not count:
            return ()
        self.free -= count
        for index, available in enumerate(self._counts):
            if available >= count:
                runs: Pages = (self._take_from(index, count),)
                break
        else:
            runs = self._gather(count)
        self._emit(Acquired(self.name, owner, runs))
        return runs

    def give(self, owner: int, runs: Pages) -> None:
        if not runs:
            return
        self._emit(Released(self.name, owner, runs))
        starts, counts = self._starts, self._counts
        for first, count in runs:
            self.free += count
            index = bisect_left(starts, first)
            if index < len(starts) and starts[index] == first + count:
                del starts[index]
                count += counts.pop(index)
            if index and starts[index - 1] + counts[index - 1] == first:
                counts[index - 1] += count
            else:
                starts.insert(index, first)
                counts.insert(index, count)

    def reset(self) -> None:
        self._emit(PoolReset(self.name))
        self.free, self._starts, self._counts = self.size, [self._first], [self._room]

    def _take_from(self, index: int, count: int) -> tuple[int, int]:
        first = self._starts[index]
        if self._counts[index] == count:
            del self._starts[index], self._counts[index]
        else:
            self._starts[index] += count
            self._counts[index] -= count
        return first, count

    def _gather(self, count: int) -> Pages:
        # Largest first: crumbs that are left alone can still merge with their neighbours.
        runs = []
        while count:
            largest = max(self._counts)
            runs.append(self._take_from(self._counts.index(largest), min(largest, count)))
            count -= runs[-1][1]
        return tuple(runs)


class SlotPool:
    """Single indices, reused first in, first out."""

    def __init__(self, name: str, size: int, emit: Callable[[Event], None]) -> None:
        self.name = name
        self.size = size
        self.free = size
        self._emit = emit
        self._never_used = iter(range(size))
        self._returned: deque[int] = deque()

    def take(self, owner: int) -> int:
        if not self.free:
            raise PoolExhausted(f"no free {self.name}")
        self.free -= 1
        index = next(self._never_used, None)
        if index is None:
            index = self._returned.popleft()
        self._emit(Acquired(self.name, owner, ((index, 1),)))
        return index

    def give(self, owner: int, index: int) -> None:
        self._emit(Released(self.name, owner, ((index, 1),)))
        self.free += 1
        self._returned.append(index)
