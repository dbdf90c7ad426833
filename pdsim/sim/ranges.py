"""A map from ranges of integers to values."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranges(Generic[T]):
    __slots__ = ("_starts", "_values")

    def __init__(self) -> None:
        self._starts = [0]
        self._values: list[T | None] = [None]

    def put(self, start: int, end: int, value: T | None) -> list[T | None]:
        """Returns the values that it overwrote."""
        starts, values = self._starts, self._values
        first = bisect_right(starts, start)
        after = bisect_right(starts, end, first)
        overlapped = values[first - 1 : after - (starts[after - 1] == end)]
        if starts[first - 1] == start:
            first -= 1
        starts[first:after] = start, end
        values[first:after] = value, values[after - 1]
        return overlapped

    def values(self, start: int, end: int) -> list[T | None]:
        first = bisect_right(self._starts, start)
        return self._values[first - 1 : bisect_left(self._starts, end, first)]

    def items(self, start: int, end: int) -> list[tuple[int, int, T | None]]:
        starts, values = self._starts, self._values
        first = bisect_right(starts, start)
        if first == len(starts) or starts[first] >= end:
            return [(start, end, values[first - 1])]
        after = bisect_left(starts, end, first)
        inner = starts[first:after]
        return list(zip([start, *inner], [*inner, end], values[first - 1 : after], strict=True))
