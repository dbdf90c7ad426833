"""The Lamport kernels, as one of a group's all-reduces."""

from typing import Any

import torch
from torch import Tensor

from pdsim.protocols.choice import LAMPORT_BYTES
from pdsim_backends.groups.reducers.reducer import Reducer
from pdsim_backends.lamport.group import LamportAllReduce


class LamportReducer(Reducer):
    """It keeps the timeout that it was made with."""

    def __init__(self, group: Any, device: torch.device, timeout_s: float) -> None:
        self._lamport = LamportAllReduce(group, device, LAMPORT_BYTES, timeout_s)

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        return self._lamport.all_reduce(tensor)

    def missing_ranks(self) -> list[int]:
        spin = self._lamport.timed_out_spin()
        return [spin.source] if spin else []
