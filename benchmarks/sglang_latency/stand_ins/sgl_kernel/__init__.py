"""The four kernels that SGLang's Llama needs, in Triton: its own wheel is built for one torch."""

import torch
import triton
import triton.language as tl
from hollow import hollow_out

__getattr__ = hollow_out(__name__)

_COLUMNS = 1024


@triton.jit
def _norm(x, residual, weight, out, width, epsilon, ADDS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if ADDS:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, values, inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + at, values * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def _gate(x, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(x + 2 * row * width + columns, inside).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + columns, inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _turn(heads, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    at = heads + tl.arange(0, HEADS)[:, None] * 2 * HALF + tl.arange(0, HALF)[None, :]
    first, second = tl.load(at).to(tl.float32), tl.load(at + HALF).to(tl.float32)
    tl.store(at, first * cos - second * sin)
    tl.store(at + HALF, second * cos + first * sin)


@triton.jit
def _rotate(
    positions,
    table,
    query,
    key,
    query_stride,
    key_stride,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    at = table + tl.load(positions + row) * 2 * HALF + tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(at), tl.load(at + HALF)
    _turn(query + row * query_stride, cos, sin, QUERIES, HALF)
    _turn(key + row * key_stride, cos, sin, KEYS, HALF)


def rmsnorm(x, weight, epsilon):
    out, (rows, width) = torch.empty_like(x), x.shape
    _norm[(rows,)](x, x, weight, out, width, epsilon, False, triton.next_power_of_2(width))
    return out


def fused_add_rmsnorm(x, residual, weight, epsilon):
    rows, width = x.shape
    _norm[(rows,)](x, residual, weight, x, width, epsilon, True, triton.next_power_of_2(width))


def silu_and_mul(x, out):
    rows, width = out.shape
    _gate[(rows, triton.cdiv(width, _COLUMNS))](x, out, width, _COLUMNS)


def apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert is_neox and cos_sin_cache.shape[1] == head_size
    strides = query.stride(0), key.stride(0)
    heads = query.shape[1] // head_size, key.shape[1] // head_size
    _rotate[(len(positions),)](
        positions, cos_sin_cache, query, key, *strides, *heads, head_size // 2
    )
