"""Holds the stand-in kernels to plain torch. With TRITON_INTERPRET=1 it needs no GPU."""

import os

import sgl_kernel
import torch
from torch.testing import assert_close

torch.manual_seed(0)
torch.set_default_device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
x, residual, weight = torch.randn(3, 96), torch.randn(3, 96), torch.randn(96)
assert_close(sgl_kernel.rmsnorm(x, weight, 1e-5), torch.rms_norm(x, (96,), weight, 1e-5))

total = x + residual
sgl_kernel.fused_add_rmsnorm(x, residual, weight, 1e-5)
assert_close((x, residual), (torch.rms_norm(total, (96,), weight, 1e-5), total))

sgl_kernel.silu_and_mul(x, out := torch.empty(3, 48))
assert_close(out, torch.nn.functional.silu(x[:, :48]) * x[:, 48:])

positions, table = torch.tensor([4, 0, 2]), torch.randn(5, 16)
cos, sin = table[positions, None].chunk(2, -1)
first, second = x.view(3, 6, 16).chunk(2, -1)
turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).view(3, 96)
sgl_kernel.apply_rope_with_cos_sin_cache_inplace(positions, x[:, :64], x[:, 64:], 16, table, True)
assert_close(x, turned)
