"""The shape of a launch, and where each thread stands in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

WARP_THREADS = 32
Pair = tuple[int, int]  # x and y; z is always 1


class Position(NamedTuple):
    cluster: int
    block: int
    thread: int


@dataclass(frozen=True)
class Shape:
    grid: Pair  # in blocks
    threads: int
    cluster: Pair = (1, 1)

    def __str__(self) -> str:
        clusters = f" in clusters of {prod(self.cluster)}" if self.cluster != (1, 1) else ""
        return f"{self.blocks}x{self.threads}{clusters}"

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    def positions(self) -> Iterator[Position]:
        (wide, high), columns = self.cluster, self.grid[0]
        for block, thread in product(range(self.blocks), range(self.threads)):
            y, x = divmod(block, columns)
            yield Position(y // high * (columns // wide) + x // wide, block, thread)

    def special_registers(self, position: Position) -> dict[str, int]:
        (wide, high), (columns, rows) = self.cluster, self.grid
        y, x = divmod(position.block, columns)
        vectors = {
            "tid": (position.thread, 0, 0),
            "ntid": (self.threads, 1, 1),
            "ctaid": (x, y, 0),
            "nctaid": (columns, rows, 1),
            "clusterid": (x // wide, y // high, 0),
            "nclusterid": (columns // wide, rows // high, 1),
            "cluster_ctaid": (x % wide, y % high, 0),
            "cluster_nctaid": (wide, high, 1),
        }
        return {
            f"%{name}.{axis}": value
            for name, vector in vectors.items()
            for axis, value in zip("xyz", vector, strict=True)
        } | {
            "%cluster_ctarank": y % high * wide + x % wide,
            "%cluster_nctarank": wide * high,
            "%laneid": position.thread % WARP_THREADS,
            "WARP_SZ": WARP_THREADS,
        }
