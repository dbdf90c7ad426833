"""What an all-reduce has to provide, and what several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from pdsim.core.errors import InputError
from pdsim_backends.ipc.channel import Channel

T = TypeVar("T")

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Reducer(ABC):
    """Made by all ranks of a group together. All then make the same calls, one at a time."""

    # Bytes that the peers can reach, in which a tensor is summed without being copied.
    pool: Tensor | None = None

    @abstractmethod
    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        """Of a flat tensor, on the current stream. It may overwrite its argument."""

    def missing_ranks(self) -> list[int]:
        """Those that it gave up waiting for, in any call so far. It never waits for the device."""
        return []

    def pool_offset(self, tensor: Tensor) -> int | None:
        if self.pool is None:
            return None
        offset = tensor.data_ptr() - self.pool.data_ptr()
        return offset if 0 <= offset < len(self.pool) else None


def add_in_order(tensors: Sequence[Tensor]) -> Tensor:
    """In fp32 and in rank order, so that an element's sum depends on nothing but its terms."""
    total = tensors[0].to(torch.float32, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    return total


def gather(channel: Channel, value: T) -> list[T]:
    payloads = channel.all_gather(msgspec.msgpack.encode(value))
    return [msgspec.msgpack.decode(payload, type=type(value)) for payload in payloads]


def on_every_rank(channel: Channel, step: Callable[[], T]) -> T:
    """A step of setting up. If it fails on any rank, all raise, so that none is left waiting."""
    results, problem = [], ""
    try:
        results.append(step())
    except (InputError, ImportError, RuntimeError) as error:
        problem = f"on rank {channel.rank}, {error}"
    if problems := [each for each in gather(channel, problem) if each]:
        raise InputError(problems[0])
    return results[0]
