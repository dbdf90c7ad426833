# mypy: disable-error-code="import-not-found, import-untyped"
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Paged attention in Triton. Keys are found slot by slot, so the page size does not matter.

Both kernels keep a running softmax (Dao et al., FlashAttention, 2022). Decode has one query a row,
so it takes its parallelism from stretches of the context, and merges them afterwards.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdsim_backends.executors.llama.attention_metadata import (
    KEY_TILE,
    QUERY_TILE,
    AttentionMetadata,
)

# The fastest of a small sweep on an H100, for heads of 128.
_PREFILL_TUNING = {"KEY_TILE": KEY_TILE, "num_warps": 8, "num_stages": 5}
_DECODE_TUNING = {"KEY_TILE": KEY_TILE, "num_warps": 2, "num_stages": 3}
_FRUGAL_TUNING = {"KEY_TILE": 16, "num_warps": 8, "num_stages": 1}  # fits any shared memory
_TUNED_SHARED_BYTES = 160 * 1024
_SMALLEST_DOT = 16
_MERGE_BLOCK = 16


def attend(q: Tensor, cache: Tensor, plan: AttentionMetadata) -> Tensor:
    tokens, heads, head_dim = q.shape
    kv_heads, work = cache.shape[2], plan.sizes.work
    dim_block = max(_SMALLEST_DOT, triton.next_power_of_2(head_dim))
    inputs = (q, cache[0], cache[1], plan.context, plan.work)
    constants = (math.log2(math.e) / math.sqrt(head_dim), heads, kv_heads, head_dim, dim_block)
    tuning = _DECODE_TUNING if plan.sizes.is_decode else _PREFILL_TUNING
    if q.dtype == torch.float32 or head_dim > 128 or not _has_room(q.device):
        tuning = _FRUGAL_TUNING
    if not plan.sizes.is_decode:
        out = q.new_zeros(tokens, heads * head_dim)  # no tile covers the padding
        _prefill[(heads, work)](*inputs, out, *constants, QUERY_TILE, **tuning)
        return out
    out = q.new_empty(tokens, heads * head_dim)
    partials = q.new_empty(work, heads, dim_block, dtype=torch.float32)
    log_sums = q.new_empty(work, heads, dtype=torch.float32)
    group_block = max(_SMALLEST_DOT, triton.next_power_of_2(heads // kv_heads))
    _decode[(kv_heads, work)](*inputs, partials, log_sums, *constants, group_block, **tuning)
    _merge[(tokens, heads)](
        partials, log_sums, plan.work_starts, out, heads, head_dim, dim_block, _MERGE_BLOCK
    )
    return out


@functools.cache
def _has_room(device: torch.device) -> bool:
    """Triton's interpreter runs on the CPU, and has no such limit."""
    if device.type != "cuda":
        return True
    properties = torch.cuda.get_device_properties(device)
    return bool(properties.shared_memory_per_multiprocessor >= _TUNED_SHARED_BYTES)


@triton.jit
def _fold(
    q,
    keys,
    values,
    slots,
    start,
    end,
    last_visible,
    weighted,
    highest,
    total,
    SCALE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEY_TILE: tl.constexpr,
    IS_MASKED: tl.constexpr,
):
    """Fold keys `start` to `end` into the running softmax. Scores are in powers of two."""
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    for first in range(start, end, KEY_TILE):
        at = first + tl.arange(0, KEY_TILE)
        # Past the end, read the last key again: another request's slot might hold a NaN.
        slot = tl.load(slots + (tl.minimum(at, end - 1) if IS_MASKED else at))
        offsets = slot[:, None].to(tl.int64) * SLOT_STRIDE + dims
        k = tl.load(keys + offsets, dims < DIM, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        if IS_MASKED:
            scores = tl.where(at[None, :] <= last_visible, scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        v = tl.load(values + offsets, dims < DIM, 0.0)
        weighted = tl.dot(shares.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(shares, 1)
        highest = raised
    return weighted, highest, total


@triton.jit
def _prefill(
    queries,
    keys,
    values,
    context,
    work,
    out,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    head, piece = tl.program_id(0), work + 4 * tl.program_id(1)
    first_token, count = tl.load(piece), tl.load(piece + 1)
    slots, position = context + tl.load(piece + 2), tl.load(piece + 3)
    rows, dims = tl.arange(0, QUERY_TILE)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    at = ((first_token + rows).to(tl.int64) * HEADS + head) * DIM + dims
    inside = (rows < count) & (dims < DIM)
    q = tl.load(queries + at, inside, 0.0)
    kv_offset = head // (HEADS // KV_HEADS) * DIM
    keys, values = keys + kv_offset, values + kv_offset

    weighted = tl.zeros((QUERY_TILE, DIM_BLOCK), tl.float32)
    highest = tl.full((QUERY_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((QUERY_TILE,), tl.float32)
    diagonal = position // KEY_TILE * KEY_TILE  # every query sees all the keys before this
    weighted, highest, total = _fold(
        q, keys, values, slots, 0, diagonal, 0, weighted, highest, total,
        SCALE, KV_HEADS * DIM, DIM, DIM_BLOCK, KEY_TILE, False,
    )  # fmt: skip
    weighted, highest, total = _fold(
        q, keys, values, slots, diagonal, position + count, position + rows,
        weighted, highest, total, SCALE, KV_HEADS * DIM, DIM, DIM_BLOCK, KEY_TILE, True,
    )  # fmt: skip
    tl.store(out + at, (weighted / total[:, None]).to(q.dtype), inside)


@triton.jit
def _decode(
    queries,
    keys,
    values,
    context,
    work,
    partials,
    log_sums,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """One program serves all the query heads of a KV head, so each key is read once."""
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    row = tl.load(work + 4 * piece)
    start, end = tl.load(work + 4 * piece + 1), tl.load(work + 4 * piece + 2)
    if start < end:
        members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
        heads, in_group = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
        q_at = (row * HEADS + heads[:, None]) * DIM + dims
        q = tl.load(queries + q_at, in_group[:, None] & (dims < DIM), 0.0)
        weighted, highest, total = _fold(
            q, keys + kv_head * DIM, values + kv_head * DIM, context, start, end, end - 1,
            tl.zeros((GROUP_BLOCK, DIM_BLOCK), tl.float32),
            tl.full((GROUP_BLOCK,), float("-inf"), tl.float32),
            tl.zeros((GROUP_BLOCK,), tl.float32),
            SCALE, KV_HEADS * DIM, DIM, DIM_BLOCK, KEY_TILE, True,
        )  # fmt: skip
        at = piece * HEADS + heads
        mean = weighted / total[:, None]
        tl.store(partials + at[:, None] * DIM_BLOCK + dims, mean, in_group[:, None])
        tl.store(log_sums + at, highest + tl.log2(total), in_group)


@triton.jit
def _merge(
    partials,
    log_sums,
    work_starts,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(work_starts + row), tl.load(work_starts + row + 1)
    dims = tl.arange(0, DIM_BLOCK)
    weighted = tl.zeros((DIM_BLOCK,), tl.float32)
    highest, total = float("-inf"), 0.0
    for first in range(start, end, BLOCK):
        pieces = first + tl.arange(0, BLOCK)
        at, inside = pieces * HEADS + head, pieces < end
        scores = tl.load(log_sums + at, inside, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores))
        shares, decay = tl.exp2(scores - raised), tl.exp2(highest - raised)
        means = tl.load(partials + at[:, None] * DIM_BLOCK + dims[None, :], inside[:, None], 0.0)
        weighted = weighted * decay + tl.sum(shares[:, None] * means, 0)
        total = total * decay + tl.sum(shares)
        highest = raised
    # The highest piece's share is 1, so only a padding row, which has no pieces, totals less.
    mean = weighted / tl.maximum(total, 1.0)
    tl.store(out + (row * HEADS + head) * DIM + dims, mean.to(out.dtype.element_ty), dims < DIM)
