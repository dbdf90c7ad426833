# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"
"""Triton versions of the elementwise steps in ops.py, each one pass over memory.

Every size is a compile-time constant of the model, so no batch triggers a compilation.
"""

import triton
import triton.language as tl
from torch import Tensor

from pdsim_backends.executors.llama.attention_kernels import attend
from pdsim_backends.executors.llama.ops import Ops

_SILU_BLOCK = 2048


def add_and_norm(residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    tokens, width = residual.shape
    normed = residual.new_empty(tokens, width)
    _add_and_norm[(tokens,)](
        residual, update, weight, normed, epsilon, width, triton.next_power_of_2(width), num_warps=8
    )
    return normed


def rotate_and_store(
    qkv: Tensor,
    rotation: Tensor,
    qk_norm: Tensor | None,
    epsilon: float,
    cache: Tensor,
    write_slots: Tensor,
) -> Tensor:
    _, _, kv_heads, head_dim = cache.shape
    tokens, heads = len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, head_dim)
    blocks = map(triton.next_power_of_2, (heads + 2 * kv_heads, head_dim // 2))
    _rotate_and_store[(tokens,)](
        *(qkv, rotation, qk_norm, write_slots, q, cache[0], cache[1]),
        *(epsilon, heads, kv_heads, head_dim, *blocks),
        num_warps=8,
    )
    return q


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _gated_silu[(tokens, triton.cdiv(width, _SILU_BLOCK))](gate_up, out, width, _SILU_BLOCK)
    return out


TRITON_OPS = Ops(add_and_norm, rotate_and_store, attend, gated_silu)


@triton.jit
def _add_and_norm(
    residual,
    update,
    weight,
    normed,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    dtype = normed.dtype.element_ty
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        summed = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(residual + at, summed, inside)
        x = summed.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)
    tl.store(normed + at, (x * tl.load(weight + columns, inside).to(tl.float32)).to(dtype), inside)


@triton.jit
def _rotate_and_store(
    qkv,
    rotation,
    qk_norm,
    write_slots,
    q,
    keys,
    values,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    in_half = column < DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    plain_low, plain_high = tl.load(source, inside, 0.0), tl.load(source + DIM // 2, inside, 0.0)

    low, high = plain_low.to(tl.float32), plain_high.to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPSILON)
        weight = qk_norm + tl.where(is_query, 0, DIM) + column
        low *= scale * tl.load(weight, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + DIM // 2, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + token * DIM + column, in_half, 0.0)
    sin = tl.load(rotation + token * DIM + DIM // 2 + column, in_half, 0.0)
    turned_low = (low * cos - high * sin).to(plain_low.dtype)
    turned_high = (high * cos + low * sin).to(plain_low.dtype)

    _store_head(
        q + (token * HEADS + head) * DIM + column, turned_low, turned_high, inside & is_query, DIM
    )
    slot = tl.load(write_slots + token).to(tl.int64)
    kept = inside & (slot >= 0)
    at = (slot * KV_HEADS + head - HEADS) * DIM + column
    _store_head(keys + at, turned_low, turned_high, kept & ~is_query & ~is_value, DIM)
    _store_head(values + at - KV_HEADS * DIM, plain_low, plain_high, kept & is_value, DIM)


@triton.jit
def _store_head(target, low, high, mask, DIM: tl.constexpr):
    tl.store(target, low, mask)
    tl.store(target + DIM // 2, high, mask)


@triton.jit
def _gated_silu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    tl.store(out + token * WIDTH + columns, result.to(out.dtype.element_ty), inside)
