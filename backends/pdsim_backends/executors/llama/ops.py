"""What a layer does between its matrix products, in plain torch.

These run on a CPU, and are the reference for the GPU's kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from pdsim_backends.executors.llama.attention_metadata import NO_SLOT, AttentionMetadata


def add_and_norm(residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Add `update` to `residual` in place, and give the RMS norm of the sum."""
    if update is not None:
        residual += update
    return _norm(residual, weight, epsilon)


def rotate_and_store(
    qkv: Tensor,
    rotation: Tensor,
    qk_norm: Tensor | None,
    epsilon: float,
    cache: Tensor,
    write_slots: Tensor,
) -> Tensor:
    """Write K and V to a layer's `cache`, and give the queries, as `[tokens, heads, head_dim]`.

    `rotation` is each token's cosines and then its sines, in float32.
    """
    _, _, kv_heads, head_dim = cache.shape
    heads = qkv.unflatten(1, (-1, head_dim))  # type: ignore[no-untyped-call]
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if qk_norm is not None:
        q, k = _norm(q, qk_norm[0], epsilon), _norm(k, qk_norm[1], epsilon)
    is_real = write_slots != NO_SLOT
    cache[:, write_slots[is_real]] = torch.stack([_rotate(k, rotation), v])[:, is_real]
    return _rotate(q, rotation)


def attend(q: Tensor, cache: Tensor, plan: AttentionMetadata) -> Tensor:
    out = q.new_zeros(q.shape)
    tokens, contexts = pairwise(plan.token_starts.tolist()), pairwise(plan.context_starts.tolist())
    for (first, last), (start, end) in zip(tokens, contexts, strict=True):
        if first == last:
            continue
        k, v = cache.index_select(1, plan.context[start:end]).transpose(1, 2)
        visible = torch.arange(end - start, device=q.device) <= plan.positions[first:last, None]
        out[first:last] = functional.scaled_dot_product_attention(
            q[None, first:last].transpose(1, 2), k[None], v[None], visible, enable_gqa=True
        )[0].transpose(0, 1)
    return out.flatten(1)


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate) * up


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


@dataclass(frozen=True)
class Ops:
    add_and_norm: Callable[[Tensor, Tensor | None, Tensor, float], Tensor]
    rotate_and_store: Callable[[Tensor, Tensor, Tensor | None, float, Tensor, Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, AttentionMetadata], Tensor]
    gated_silu: Callable[[Tensor], Tensor]


TORCH_OPS = Ops(add_and_norm, rotate_and_store, attend, gated_silu)
