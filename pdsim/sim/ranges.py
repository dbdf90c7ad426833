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
        first, after = bisect_left(starts, start), bisect_right(starts, end)
        overlapped = values[bisect_right(starts, start) - 1 : bisect_left(starts, end)]
        starts[first:after] = start, end
        values[first:after] = value, values[after - 1]
        return overlapped

    def items(self, start: int, end: int) -> list[tuple[int, int, T | None]]:
        starts, values = self._starts, self._values
        first, after = bisect_right(starts, start), bisect_left(starts, end)
        if first == after:
            return [(start, end, values[first - 1])]
        inner = starts[first:after]
        return list(zip([start, *inner], [*inner, end], values[first - 1 : after], strict=True))
