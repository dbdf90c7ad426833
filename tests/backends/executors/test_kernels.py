"""The Triton kernels against the plain torch path: on a GPU, or with TRITON_INTERPRET=1."""

import os
import random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from pdsim_backends.executors.llama.attention_metadata import (  # noqa: E402
    AttentionMetadata,
    AttentionMetadataBuilder,
)
from pdsim_backends.executors.llama.fused_kernels import TRITON_OPS  # noqa: E402
from pdsim_backends.executors.llama.ops import TORCH_OPS  # noqa: E402
from pdsim_backends.executors.pool import PoolShape  # noqa: E402

from pdsim.core.batch import Batch, Row  # noqa: E402
from pdsim.core.pages import pages_for  # noqa: E402
from pdsim.core.request import Request  # noqa: E402

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
HALF = torch.float16 if IS_INTERPRETED else torch.bfloat16  # the interpreter has no bfloat16

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not IS_INTERPRETED and not torch.cuda.is_available(), reason="needs a GPU"),
]
shapes = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(32, 8, 128, HALF), (9, 3, 80, torch.float32)],
    ids=["llama-8b", "odd-sizes"],
)


def draw(*shape, dtype):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_close(actual, exact):
    """`exact` is computed in float32, and compared row by row so that one bad row shows."""
    errors = (actual.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-6)
    assert errors.max() < (1e-4 if actual.dtype == torch.float32 else 1.5e-2)


@shapes
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_attention_over_scattered_pages(kind, heads, kv_heads, head_dim, dtype):
    spans = [(0, 1), (0, 130), (200, 70), (63, 1), (64, 129)]
    if kind == "decode":
        spans = [(0, 1), (63, 1), (64, 1), (300, 1), (1500, 1)]
    shape = PoolShape(1, 2, 700, 3, kv_heads, head_dim, dtype)
    free = random.Random(0).sample(range(shape.pages), shape.pages)
    rows = []
    for rid, (start, count) in enumerate(spans):
        pages = tuple((free.pop(), 1) for _ in range(pages_for(start + count, shape.page_size)))
        rows.append(Row(rid, Request(rid, ((rid, 9999),), 9999, 1, 1), pages, start, count, 0))
    tokens = sum(row.count for row in rows) + 3
    planner = AttentionMetadataBuilder(shape, 100, decode_splits=40, pins=False)
    sizes = planner.decode_sizes(tokens) if kind == "decode" else planner.prefill_sizes(tokens, 8)
    plan = AttentionMetadata.over(planner.pack(Batch(kind, rows), sizes).to(DEVICE), sizes)
    cache = torch.full(shape.dims[1:], torch.nan, dtype=dtype, device=DEVICE)
    cache[:, plan.context] = draw(2, len(plan.context), kv_heads, head_dim, dtype=dtype)
    q = 2 * draw(tokens, heads, head_dim, dtype=dtype)

    exact = TORCH_OPS.attend(q.float(), cache.float(), plan)
    assert_close(TRITON_OPS.attend(q, cache, plan), exact)


@shapes
@pytest.mark.parametrize("has_qk_norm", [False, True])
def test_rotation_writes_only_its_own_slots(has_qk_norm, heads, kv_heads, head_dim, dtype):
    qkv = draw(4, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    rotation = draw(4, head_dim, dtype=torch.float32)
    qk_norm = draw(2, head_dim, dtype=dtype) if has_qk_norm else None
    slots = torch.tensor([5, -1, 0, 2], dtype=torch.int32, device=DEVICE)
    cache = draw(2, 8, kv_heads, head_dim, dtype=dtype)
    exact_cache = cache.float().clone()

    q = TRITON_OPS.rotate_and_store(qkv, rotation, qk_norm, 1e-5, cache, slots)
    exact = TORCH_OPS.rotate_and_store(qkv.float(), rotation, qk_norm, 1e-5, exact_cache, slots)
    assert_close(q, exact)
    assert_close(cache, exact_cache)


@pytest.mark.parametrize(("width", "dtype"), [(4096, HALF), (2100, torch.float32)])
def test_norm_and_activation(width, dtype):
    weight = draw(width, dtype=dtype)
    for update in (None, draw(3, width, dtype=dtype)):
        residual = draw(3, width, dtype=dtype)
        exact_residual = residual.float().clone()
        normed = TRITON_OPS.add_and_norm(residual, update, weight, 1e-5)
        assert_close(normed, TORCH_OPS.add_and_norm(exact_residual, update, weight, 1e-5))
        assert_close(residual, exact_residual)
    gate_up = draw(3, 2 * width, dtype=dtype)
    assert_close(TRITON_OPS.gated_silu(gate_up), TORCH_OPS.gated_silu(gate_up.float()))
