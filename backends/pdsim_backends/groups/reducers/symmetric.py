"""All-reduces that sum in place, at the same offset of a buffer that every rank has registered."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from pdsim.protocols.choice import WINDOW_BYTES, Algorithm
from pdsim_backends.groups.reducers.reducer import Reducer, gather
from pdsim_backends.ipc.channel import Channel


class SymmetricReducer(Reducer):
    """The first half of the buffer stages other tensors, and the second is the pool."""

    def __init__(self, buffer: Tensor, sum_in_place: Callable[[Tensor], object]) -> None:
        self._staging, self.pool = buffer.chunk(2)
        self._sum_in_place = sum_in_place

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        if self.pool_offset(tensor) is not None:
            self._sum_in_place(tensor)
            return tensor
        staged = self._staging[: tensor.nbytes].view(tensor.dtype).copy_(tensor)
        self._sum_in_place(staged)
        return tensor.copy_(staged)


def open_symmetric_memory(
    group: Any, device: torch.device, size_bytes: int
) -> dict[Algorithm, Reducer]:
    """Torch's two-shot, and its multimem if every rank has a multicast address."""
    symm_mem = import_module("torch.distributed._symmetric_memory")
    buffer = symm_mem.empty(2 * size_bytes, dtype=torch.uint8, device=device)
    handle = symm_mem.rendezvous(buffer, group)

    def reducer(operator: Any) -> Reducer:
        return SymmetricReducer(buffer, lambda tensor: operator(tensor, "sum", group.group_name))

    operators = torch.ops.symm_mem
    reducers: dict[Algorithm, Reducer] = {"two-shot": reducer(operators.two_shot_all_reduce_)}
    # A device may claim multicast and still be refused it, say for want of a fabric manager.
    if all(gather(Channel(group), handle.multicast_ptr != 0)):
        reducers["multimem"] = reducer(operators.multimem_all_reduce_)
    return reducers


def open_window(channel: Channel, device: torch.device) -> Reducer | None:
    nccl = import_module("nccl.core")
    unique_id = channel.broadcast(bytes(nccl.get_unique_id()) if channel.rank == 0 else b"")
    communicator = nccl.Communicator.init(
        channel.size, channel.rank, nccl.UniqueId.from_bytes(unique_id)
    )
    buffer = nccl.torch.empty(2 * WINDOW_BYTES, dtype=torch.uint8, device=device)
    window = communicator.register_window(buffer, nccl.WindowFlag.COLL_SYMMETRIC)
    # Registration can succeed and do nothing, as under NCCL_CUMEM_ENABLE=0.
    if not all(gather(channel, bool(window.handle))):
        return None

    def sum_in_window(tensor: Tensor) -> None:
        stream = torch.cuda.current_stream(device).cuda_stream
        communicator.allreduce(tensor, tensor, nccl.SUM, stream=stream)

    return SymmetricReducer(buffer, sum_in_window)
