"""All-reduces over a process group, with no memory of their own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pdsim_backends.groups.reducers.reducer import Reducer, add_in_order

_PIECE_ELEMENTS = 2**23  # each rank holds one piece of every other's


class ProcessGroupReducer(Reducer):
    """NCCL's or gloo's own. It waits for ever, so a hang in it is the watchdog's to find."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        dist.all_reduce(tensor, group=self._group)
        return tensor


class OrderedReducer(ProcessGroupReducer):
    """`deterministic` where the custom kernels cannot run. It gives the same bits as they do."""

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        for piece in torch.split(tensor, _PIECE_ELEMENTS):
            pieces = [torch.empty_like(piece) for _ in range(self._group.size())]
            dist.all_gather(pieces, piece, group=self._group)
            piece.copy_(add_in_order(pieces))
        return tensor
