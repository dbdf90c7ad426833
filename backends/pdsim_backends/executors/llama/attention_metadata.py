"""Turns a batch into the integers that the kernels read, packed for one copy to the device."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch

from pdsim.core.batch import LAST_SAMPLED, Batch, Row
from pdsim.core.pages import Pages
from pdsim_backends.executors.pool import PoolShape, Slots

NO_SLOT = -1  # padding writes no KV
QUERY_TILE = 128  # a prefill attention program's queries
KEY_TILE = 64
_WORK_FIELDS = 4
_ALIGNMENT = 4  # integers; Triton compiles again for a pointer that is not on 16 bytes


@dataclass(frozen=True)
class Sizes:
    """A plan's padded sizes. A CUDA graph serves every batch that pads to the same ones."""

    is_decode: bool
    tokens: int
    rows: int
    work: int


@dataclass(frozen=True)
class AttentionMetadata:
    """Views of one packed int32 tensor.

    Attention is cut into even pieces of `work`, so that its time follows the total context and not
    the longest. A prefill piece is a tile of queries: (first token, tokens, where the row's slots
    start in `context`, the first's position). A decode piece is a stretch of one row's context:
    (row, start, end, 0). A padding piece is all zeros.
    """

    sizes: Sizes
    token_ids: torch.Tensor  # -1 - r stands for what row r of the last decode batch sampled
    positions: torch.Tensor
    write_slots: torch.Tensor
    token_starts: torch.Tensor  # rows + 1 of each of these three
    context_starts: torch.Tensor
    work_starts: torch.Tensor
    work: torch.Tensor
    context: torch.Tensor  # the slot of every position of every row

    @classmethod
    def over(cls, packed: torch.Tensor, sizes: Sizes) -> "AttentionMetadata":
        return cls(sizes, *(packed[section] for section in _sections(sizes)))


def header_length(sizes: Sizes) -> int:
    """The integers before `context`."""
    return int(_sections(sizes)[-1].start)


def _sections(sizes: Sizes) -> list[slice]:
    sections, start = [], 0
    for length in [sizes.tokens] * 3 + [sizes.rows + 1] * 3 + [sizes.work * _WORK_FIELDS]:
        sections.append(slice(start, start + length))
        start += round_up(length, _ALIGNMENT)
    return [*sections, slice(start, None)]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class AttentionMetadataBuilder:
    """`decode_splits` is how many even stretches a decode batch's whole context is cut into."""

    def __init__(self, pool: PoolShape, vocab_size: int, decode_splits: int, pins: bool) -> None:
        self._page_size = pool.page_size
        self._all_slots = np.arange(pool.slots, dtype=np.int32)
        self._vocab_size = vocab_size
        self._decode_splits = decode_splits
        self._pins = pins
        # Of the last decode batch, by rid.
        self._last_rows: dict[int, int] = {}
        self._last_slots: dict[int, tuple[Pages, Slots]] = {}

    def decode_sizes(self, rows: int) -> Sizes:
        return Sizes(True, rows, rows, rows + self._decode_splits)

    def prefill_sizes(self, tokens: int, rows: int) -> Sizes:
        return Sizes(False, tokens, rows, tokens // QUERY_TILE + rows)

    def pack(self, batch: Batch, sizes: Sizes) -> torch.Tensor:
        """Plain lists, since numpy's cost for each call outweighs a decode batch's few rows."""
        rows = batch.rows
        slots = [self._slots(row) for row in rows]
        lengths = [row.start + row.count for row in rows]
        token_starts = [0, *accumulate([row.count for row in rows])]
        context_starts = [0, *accumulate(lengths)]
        *header, context = _sections(sizes)
        length = context.start + context_starts[-1]
        packed = torch.empty(length, dtype=torch.int32, pin_memory=self._pins)
        out = packed.numpy()
        if rows:
            np.concatenate([s[:n] for s, n in zip(slots, lengths, strict=True)], out=out[context])

        token_ids: list[int] = []
        positions: list[int] = []
        write_slots: list[int] = []
        if sizes.is_decode:
            token_ids = [self._decode_input(row) for row in rows]
            positions = [row.start for row in rows]
            write_slots = [each.item(at) for each, at in zip(slots, positions, strict=True)]
            work, work_starts = _stretches(context_starts, self._decode_splits)
            self._last_rows = {row.rid: index for index, row in enumerate(rows)}
            self._last_slots = {r.rid: (r.pages, s) for r, s in zip(rows, slots, strict=True)}
        else:
            for row, row_slots, end in zip(rows, slots, lengths, strict=True):
                token_ids += row.request.token_ids(row.start, end, self._vocab_size)
                positions += range(row.start, end)
                write_slots += row_slots[row.start : end].tolist()
            work, work_starts = _query_tiles(rows, token_starts, context_starts), [0]

        values_and_padding = (
            (token_ids, 0),
            (positions, 0),
            (write_slots, NO_SLOT),
            (token_starts, token_starts[-1]),
            (context_starts, context_starts[-1]),
            (work_starts, work_starts[-1]),
            (work, 0),
        )
        for section, (values, padding) in zip(header, values_and_padding, strict=True):
            out[section] = values + [padding] * (section.stop - section.start - len(values))
        return packed

    def _decode_input(self, row: Row) -> int:
        return -1 - self._last_rows[row.rid] if row.token == LAST_SAMPLED else row.token

    def _slots(self, row: Row) -> Slots:
        """Decode adds a run at almost every step, so only the new runs are expanded."""
        pages, size = row.pages, self._page_size
        pieces = []
        if known := self._last_slots.get(row.rid):
            known_pages, known_slots = known
            kept = len(known_pages) - 1  # the last run may have grown
            if kept and pages[:kept] == known_pages[:kept]:
                pieces.append(known_slots[: len(known_slots) - known_pages[-1][1] * size])
                pages = pages[kept:]
        for first, count in pages:
            if first < 0 or (first + count) * size > len(self._all_slots):
                raise IndexError(f"pages {first} to {first + count - 1} are outside the pool")
            pieces.append(self._all_slots[first * size : (first + count) * size])
        slots: Slots = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if len(slots) < row.start + row.count:
            raise IndexError(f"{row.start + row.count} tokens do not fit in {len(slots)} slots")
        return slots


def _stretches(context_starts: list[int], splits: int) -> tuple[list[int], list[int]]:
    length = round_up(-(-context_starts[-1] // splits), KEY_TILE)
    work: list[int] = []
    work_starts = [0]
    for row, (start, end) in enumerate(pairwise(context_starts)):
        while end - start > length:
            work += (row, start, start + length, 0)
            start += length
        work += (row, start, end, 0)
        work_starts.append(len(work) // _WORK_FIELDS)
    return work, work_starts


def _query_tiles(rows: list[Row], token_starts: list[int], context_starts: list[int]) -> list[int]:
    tiles = [
        (first_token + done, min(row.count - done, QUERY_TILE), context_start, row.start + done)
        for row, first_token, context_start in zip(rows, token_starts, context_starts, strict=False)
        for done in range(0, row.count, QUERY_TILE)
    ]
    tiles.sort(key=lambda tile: -tile[3])  # the longest start first
    return [field for tile in tiles for field in tile]
