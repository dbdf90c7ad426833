"""`custom`, `deterministic` and `quick`: three uses of one workspace, shared by CUDA IPC."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pdsim.protocols.choice import CUSTOM_BYTES, Algorithm, Fabric, custom_stages
from pdsim.protocols.ops import PACKET_BYTES
from pdsim_backends.groups.reducers.custom_kernels import CustomKernels, compile_custom
from pdsim_backends.groups.reducers.reducer import DTYPE_NAMES, Reducer, on_every_rank
from pdsim_backends.ipc.channel import Channel
from pdsim_backends.lamport.driver import Gpu


class CustomReducer(Reducer):
    def __init__(self, kernels: CustomKernels, fabric: Fabric, pool: Tensor | None) -> None:
        self._kernels = kernels
        self._fabric = fabric
        self.pool = pool

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        stages_input = self.pool_offset(tensor) is None
        output = tensor if stages_input else torch.empty_like(tensor)
        for start in range(0, tensor.nbytes, CUSTOM_BYTES):
            size_bytes = min(CUSTOM_BYTES, tensor.nbytes - start)
            function = f"{self._kernel(size_bytes)}_{DTYPE_NAMES[tensor.dtype]}"
            addresses = tensor.data_ptr() + start, output.data_ptr() + start
            self._kernels.launch(function, stream, addresses, size_bytes, timeout_s, stages_input)
        return output

    def missing_ranks(self) -> list[int]:
        return self._kernels.missing_ranks()

    def _kernel(self, size_bytes: int) -> str:
        return "one_stage" if custom_stages(self._fabric, size_bytes) == 1 else "two_stage"


class DeterministicReducer(CustomReducer):
    """It takes every size, since falling back to NCCL would change the order of a sum."""

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        if short_bytes := -tensor.nbytes % PACKET_BYTES:
            padded = pad(tensor, (0, short_bytes // tensor.itemsize))
            return super().sum(padded, timeout_s)[: len(tensor)]
        return super().sum(tensor, timeout_s)

    def _kernel(self, size_bytes: int) -> str:
        return "one_stage"


class QuickReducer(CustomReducer):
    """Before its rounding to the tensor's type, a sum is out by at most the ranks' largest
    magnitudes among its 32 neighbours, added up and divided by 127. All ranks get the same bits.
    """

    def _kernel(self, size_bytes: int) -> str:
        return "quick"


def open_custom(channel: Channel, device: torch.device, fabric: Fabric) -> dict[Algorithm, Reducer]:
    def allocate() -> CustomKernels:
        gpu = Gpu(device.index)
        return CustomKernels(gpu, compile_custom(channel.size, gpu.capability), channel.rank)

    kernels = on_every_rank(channel, allocate)
    handles = channel.all_gather(kernels.handle)
    on_every_rank(channel, lambda: kernels.connect(handles))
    array = {"shape": (CUSTOM_BYTES,), "typestr": "|u1", "data": (kernels.pool_address, False)}
    exported = SimpleNamespace(__cuda_array_interface__=array | {"version": 2})
    pool = torch.as_tensor(exported, device=device)
    return {
        "custom": CustomReducer(kernels, fabric, pool),
        "deterministic": DeterministicReducer(kernels, fabric, pool),
        "quick": QuickReducer(kernels, fabric, None),  # what the peers read is never the tensor
    }
