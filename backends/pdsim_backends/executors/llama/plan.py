"""Turns a batch into the integers that the kernels read, packed for one copy to the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pdsim.batch import LAST_SAMPLED, Batch, Row
from pdsim.pages import Pages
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
class Plan:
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
    def over(cls, packed: torch.Tensor, sizes: Sizes) -> "Plan":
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


class Planner:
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

    def pack(self, batch: Batch, padded_tokens: int) -> tuple[torch.Tensor, Sizes]:
        rows, is_decode = batch.rows, batch.kind == "decode"
        slots = [self._slots(row) for row in rows]
        contexts = [each[: row.start + row.count] for row, each in zip(rows, slots, strict=True)]
        token_starts = _starts([row.count for row in rows])
        context_starts = _starts([len(context) for context in contexts])
        if is_decode:
            token_ids = [self._decode_input(row) for row in rows]
            self._last_rows = {row.rid: index for index, row in enumerate(rows)}
            self._last_slots = {r.rid: (r.pages, s) for r, s in zip(rows, slots, strict=True)}
            work, work_starts = _stretches(context_starts, self._decode_splits)
            sizes = self.decode_sizes(padded_tokens)
        else:
            token_ids = []
            for row in rows:
                token_ids += row.request.token_ids(
                    row.start, row.start + row.count, self._vocab_size
                )
            work, work_starts = _query_tiles(token_starts, context_starts)
            sizes = Sizes(False, padded_tokens, len(rows), len(work))

        length = header_length(sizes) + int(context_starts[-1])
        packed = torch.empty(length, dtype=torch.int32, pin_memory=self._pins)
        *header, context = (packed.numpy()[section] for section in _sections(sizes))
        if rows:
            np.concatenate(contexts, out=context)
        row_of, offsets = _expand(token_starts)
        in_context = context_starts[row_of + 1] - np.diff(token_starts)[row_of] + offsets
        values_and_padding = (
            (token_ids, 0),
            (in_context - context_starts[row_of], 0),
            (context[in_context], NO_SLOT),
            (token_starts, token_starts[-1]),
            (context_starts, context_starts[-1]),
            (work_starts, work_starts[-1]),
            (work.ravel(), 0),
        )
        for section, (values, padding) in zip(header, values_and_padding, strict=True):
            section[: len(values)] = values
            section[len(values) :] = padding
        return packed, sizes

    def _decode_input(self, row: Row) -> int:
        return -1 - self._last_rows[row.rid] if row.token == LAST_SAMPLED else row.token

    def _slots(self, row: Row) -> Slots:
        """Decode adds a run at almost every step, so only the new runs are expanded."""
        pages, size = row.pages, self._page_size
        pieces = []
        if known := self._last_slots.get(row.rid):
            known_pages, known_slots = known
            kept = len(known_pages) - 1  # the last run may have grown
            if pages[:kept] == known_pages[:kept]:
                pieces.append(known_slots[: len(known_slots) - known_pages[-1][1] * size])
                pages = pages[kept:]
        for first, count in pages:
            if first < 0 or (first + count) * size > len(self._all_slots):
                raise IndexError(f"pages {first} to {first + count - 1} are outside the pool")
            pieces.append(self._all_slots[first * size : (first + count) * size])
        slots: Slots = np.concatenate(pieces)
        if len(slots) < row.start + row.count:
            raise IndexError(f"{row.start + row.count} tokens do not fit in {len(slots)} slots")
        return slots


_Ints = NDArray[np.int64]


def _starts(lengths: list[int] | _Ints) -> _Ints:
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    starts[1:] = np.cumsum(lengths)
    return starts


def _expand(starts: _Ints) -> tuple[_Ints, _Ints]:
    """For every item of every row: its row, and its place within the row."""
    row_of = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return row_of, np.arange(len(row_of)) - starts[row_of]


def _stretches(context_starts: _Ints, splits: int) -> tuple[_Ints, _Ints]:
    length = round_up(-(-int(context_starts[-1]) // splits), KEY_TILE)
    work_starts = _starts(-(-np.diff(context_starts) // length))
    row_of, places = _expand(work_starts)
    starts = context_starts[row_of] + places * length
    ends = np.minimum(starts + length, context_starts[row_of + 1])
    return np.stack([row_of, starts, ends, 0 * ends], axis=1), work_starts


def _query_tiles(token_starts: _Ints, context_starts: _Ints) -> tuple[_Ints, _Ints]:
    work_starts = _starts(-(-np.diff(token_starts) // QUERY_TILE))
    row_of, places = _expand(work_starts)
    firsts = token_starts[row_of] + places * QUERY_TILE
    left = token_starts[row_of + 1] - firsts
    positions = np.diff(context_starts)[row_of] - left
    work = np.stack([firsts, np.minimum(left, QUERY_TILE), context_starts[row_of], positions], 1)
    return work[np.argsort(-positions, kind="stable")], work_starts  # the longest start first
