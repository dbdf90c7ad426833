"""Where the bytes of one write lie, at either end."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from pdsim.core.pages import Pages, cut, page_count, pair_runs
from pdsim_backends.executors.pool import slots_of
from pdsim_backends.transports.sizes import Space

Offsets = NDArray[np.int64]

# Copies move whole elements, so they are fastest in the widest type that fits.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_MOST_SLICED_RUNS = 16  # beyond it, two indexed passes beat a kernel for each run


class Region(Struct, frozen=True, array_like=True):
    """The same rows in each of several planes. In KV, a plane is one layer's K or V, and a row is
    one token's heads there, or some of them."""

    space: Space
    offset_bytes: int  # of row 0 in the first plane
    planes: int
    plane_stride_bytes: int
    row_stride_bytes: int
    row_bytes: int
    runs: Pages  # of rows

    @classmethod
    def rows_of(cls, space: Space, row_bytes: int, runs: Pages) -> "Region":
        return cls(space, 0, 1, 0, row_bytes, row_bytes, runs)

    @property
    def size_bytes(self) -> int:
        return self.planes * page_count(self.runs) * self.row_bytes

    @property
    def is_contiguous(self) -> bool:
        return self.planes == len(self.runs) == 1 and self.row_bytes == self.row_stride_bytes

    def packed(self) -> "Region":
        """The same bytes with no gaps, at the start of a staging buffer."""
        rows, width = page_count(self.runs), self.row_bytes
        return Region(self.space, 0, self.planes, rows * width, width, width, ((0, rows),))

    def split(self, most_bytes: int) -> Iterator["Region"]:
        step = max(1, most_bytes // (self.planes * self.row_bytes))
        for first in range(0, page_count(self.runs), step):
            yield replace(self, runs=cut(self.runs, first, first + step))

    def flat_view(self, memory: torch.Tensor) -> torch.Tensor:
        """For a contiguous region."""
        start = self.offset_bytes + self.runs[0][0] * self.row_stride_bytes
        return memory[start : start + self.size_bytes]

    def _view(self, memory: torch.Tensor, word_bytes: int) -> torch.Tensor:
        rows = max(first + count for first, count in self.runs)
        words = memory[self.offset_bytes :]
        words = words[: len(words) // word_bytes * word_bytes].view(_WORDS[word_bytes])
        return words.as_strided(
            (self.planes, rows, self.row_bytes // word_bytes),
            (self.plane_stride_bytes // word_bytes, self.row_stride_bytes // word_bytes, 1),
        )

    def _grain_bytes(self) -> int:
        strides = self.plane_stride_bytes, self.row_stride_bytes
        return math.gcd(max(_WORDS), self.offset_bytes, self.row_bytes, *strides)


def copy(source: Region, memory: torch.Tensor, target: Region, into: torch.Tensor) -> None:
    """On the current stream, all planes at once."""
    word_bytes = min(source._grain_bytes(), target._grain_bytes())
    reading, writing = source._view(memory, word_bytes), target._view(into, word_bytes)
    pairs = list(pair_runs(source.runs, target.runs))
    if len(pairs) <= _MOST_SLICED_RUNS:
        for first, to, count in pairs:
            writing[:, to : to + count].copy_(reading[:, first : first + count])
    else:
        writing[:, _rows(target, into.device)] = reading[:, _rows(source, memory.device)]


def pieces(source: Region, target: Region) -> tuple[Offsets, Offsets, Offsets]:
    """Source offset, target offset and length of each stretch that is contiguous at both ends."""
    if source.row_bytes == source.row_stride_bytes == target.row_stride_bytes:
        firsts, tos, counts = np.array(list(pair_runs(source.runs, target.runs)), np.int64).T
    else:
        firsts, tos = slots_of(source.runs, 1), slots_of(target.runs, 1)
        counts = np.ones(len(firsts), np.int64)

    def offsets(region: Region, rows: NDArray[np.integer]) -> Offsets:
        planes = np.arange(region.planes, dtype=np.int64) * region.plane_stride_bytes
        within = rows.astype(np.int64) * region.row_stride_bytes + region.offset_bytes
        return np.add.outer(planes, within).ravel()

    lengths = np.tile(counts * source.row_bytes, source.planes)
    return offsets(source, firsts), offsets(target, tos), lengths


def _rows(region: Region, device: torch.device) -> torch.Tensor | slice:
    if len(region.runs) == 1:
        first, count = region.runs[0]
        return slice(first, first + count)
    return torch.from_numpy(slots_of(region.runs, 1)).to(device, torch.int64)
