"""One rank's KV cache, laid over memory that its transport supplies."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from pdsim.core.pages import Pages
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_HOST_BLOCK_BYTES = 2**25

Slots = NDArray[np.int32]


@dataclass(frozen=True)
class PoolShape:
    """Any rank can work this out for any other, and so knows where a peer keeps each byte."""

    layers: int
    buffers: int  # per layer: K and V, or one MLA latent
    pages: int
    page_size: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    host_pages: int = 0  # of the host tier, numbered on from `pages`

    @classmethod
    def of(cls, deployment: Deployment, place: Place) -> "PoolShape":
        model, scenario = deployment.model, deployment.scenario
        dtype = DTYPES[scenario.dtype]
        if dtype.itemsize != model.kv_element_bytes:
            # The toy's values fit a byte, so it can stand in for an FP8 cache.
            dtype = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}[model.kv_element_bytes]
        return cls(
            layers=len(place.shard.layers),
            buffers=model.buffers_per_layer,
            pages=deployment.capacities[place.role].space.device_pages,
            page_size=scenario.page_size,
            kv_heads=len(place.shard.kv_heads),
            head_dim=model.mla_latent_size or model.head_dim,
            dtype=dtype,
            host_pages=deployment.capacities[place.role].space.host_pages,
        )

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    @property
    def dims(self) -> tuple[int, int, int, int, int]:
        return self.layers, self.buffers, self.slots, self.kv_heads, self.head_dim

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.nbytes // self.slots

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        """Flat bytes, at least `nbytes` of them, as `[layers, buffers, slots, heads, head_dim]`."""
        return memory[: self.nbytes].view(self.dtype).view(self.dims)


class KVPool:
    """Page p is slots `p * page_size` onwards. `memory` is flat bytes, and is zeroed here."""

    def __init__(self, shape: PoolShape, memory: torch.Tensor) -> None:
        self.shape = shape
        self.memory = memory
        self.kv = shape.view(memory).zero_()
        host_dims = replace(shape, pages=shape.host_pages).dims
        self._host_kv = torch.zeros(host_dims, dtype=shape.dtype, pin_memory=self.kv.is_cuda)

    @classmethod
    def allocate(cls, shape: PoolShape, device: torch.device) -> "KVPool":
        return cls(shape, torch.empty(shape.nbytes, dtype=torch.uint8, device=device))

    @property
    def device(self) -> torch.device:
        return self.kv.device

    def index(self, pages: Pages, tokens: int) -> torch.Tensor:
        """The slots of the first `tokens` positions, on the pool's device."""
        slots = slots_of(pages, self.shape.page_size)[:tokens]
        if len(slots) < tokens:
            raise IndexError(f"{tokens} tokens do not fit in pages that hold {len(slots)}")
        return torch.from_numpy(slots).to(self.device, torch.int64)

    def copy(self, source: Pages, target: Pages) -> None:
        """Each is wholly on the device, or wholly in the host tier."""
        if source and target:
            (reading, from_slots), (writing, to_slots) = self._locate(source), self._locate(target)
            count = min(len(from_slots), len(to_slots))
            writing[:, :, to_slots[:count]] = reading[:, :, from_slots[:count]].to(writing.device)

    def _locate(self, pages: Pages) -> tuple[torch.Tensor, torch.Tensor]:
        is_on_host = pages[0][0] >= self.shape.pages
        kv = self._host_kv if is_on_host else self.kv
        slots = slots_of(pages, self.shape.page_size) - is_on_host * self.shape.slots
        return kv, torch.from_numpy(slots).to(kv.device, torch.int64)

    def copy_out(self, pages: Pages, tokens: int) -> list[torch.Tensor]:
        """To the host, in equal blocks: pinning memory is slow, and torch reuses it by size."""
        block_tokens = max(1, _HOST_BLOCK_BYTES // self.shape.token_bytes)
        blocks = []
        for slots in torch.split(self.index(pages, tokens), block_tokens):
            kv = self.kv[:, :, slots]
            size = block_tokens * self.shape.token_bytes // kv.itemsize
            block = torch.empty(size, dtype=kv.dtype, pin_memory=kv.is_cuda)
            blocks.append(block[: kv.numel()].view(kv.shape).copy_(kv, non_blocking=True))
        return blocks

    def copy_in(self, blocks: list[torch.Tensor], pages: Pages) -> None:
        counts = [block.shape[2] for block in blocks]
        all_slots = self.index(pages, sum(counts))
        for block, slots in zip(blocks, torch.split(all_slots, counts), strict=True):
            self.kv[:, :, slots] = block.to(self.device, non_blocking=True)


def slots_of(pages: Pages, page_size: int) -> Slots:
    firsts, counts = (np.array(pages, dtype=np.int64).reshape(-1, 2) * page_size).T
    shifts = firsts - (np.cumsum(counts) - counts)
    slots: Slots = (np.arange(counts.sum()) + np.repeat(shifts, counts)).astype(np.int32)
    return slots
