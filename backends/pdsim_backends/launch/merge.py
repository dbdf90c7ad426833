"""Puts the events of many processes in order of time."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_NS = 2 * 10**9  # for a process that has stopped reporting


class Merge(Generic[T]):
    """An event is held until every source has promised that it has none that is earlier."""

    def __init__(self) -> None:
        self._held: list[tuple[int, int, int, T]] = []
        self._arrival = itertools.count()
        self._promised_ns: dict[int, int] = {}
        self._released_ns = 0

    def add(self, at_ns: int, node: int, event: T) -> None:
        heapq.heappush(self._held, (at_ns, next(self._arrival), node, event))

    def promise(self, source: int, until_ns: int) -> None:
        self._promised_ns[source] = until_ns

    def forget(self, source: int) -> None:
        self._promised_ns.pop(source, None)

    def complete_until_ns(self, now_ns: int) -> int:
        return max(min(self._promised_ns.values(), default=now_ns), now_ns - _LONGEST_WAIT_NS)

    def release(self, until_ns: int) -> Iterator[tuple[int, int, T]]:
        """Times never go back, even for an event that came too late."""
        while self._held and self._held[0][0] <= until_ns:
            at_ns, _, node, event = heapq.heappop(self._held)
            self._released_ns = max(self._released_ns, at_ns)
            yield self._released_ns, node, event
