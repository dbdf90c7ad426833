"""Inter-token gaps, of which there are too many to keep."""

_PRECISION_BITS = 10  # a bucket is at most 0.2% wide


class Histogram:
    def __init__(self) -> None:
        self._buckets: dict[int, list[int]] = {}  # count and sum

    def add(self, value: int, count: int) -> None:
        shift = value.bit_length() - _PRECISION_BITS
        key = value >> shift << shift if shift > 0 else value
        if bucket := self._buckets.get(key):
            bucket[0] += count
            bucket[1] += value * count
        else:
            self._buckets[key] = [count, value * count]

    def add_ramp(self, first: int, growth: int, length: int, count: int) -> None:
        """`first`, `first + growth` and so on, `count` times each, about a bucket at a time."""
        stride = ((first >> _PRECISION_BITS - 1) // growth if growth else length) or 1
        for start in range(0, length, stride):
            taken = stride if start + stride < length else length - start
            self.add(first + growth * (2 * start + taken - 1) // 2, count * taken)

    def mean(self) -> float | None:
        count = sum(count for count, _ in self._buckets.values())
        return sum(total for _, total in self._buckets.values()) / count if count else None

    def quantile(self, share: float) -> float | None:
        left = share * sum(count for count, _ in self._buckets.values())
        for _, (count, total) in sorted(self._buckets.items()):
            left -= count
            if left <= 0:
                return total / count
        return None
