"""The all-reduces of a GPU group, and the buffers that they need.

Everything is allocated and registered before a run, by all ranks together. A buffer that grew on
demand would be registered by only some of them, which hangs.
"""

import socket
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from pdsim.protocols.choice import (
    LAMPORT_BYTES,
    WINDOW_BYTES,
    Algorithm,
    Fabric,
    choose_all_reduce,
)
from pdsim.scenario.schema import AllReduceChoice
from pdsim_backends.ipc.channel import Channel
from pdsim_backends.requirements import is_installed

SumInPlace = Callable[[torch.Tensor], object]

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class _Member(msgspec.Struct, array_like=True):
    host: str
    device: int
    compute_capability: int
    multicast: bool
    nccl_version: int


class DeviceAllReduce:
    def __init__(self, host_group: Any, device_group: Any, device: torch.device) -> None:
        self._host_group = host_group
        self._channel = Channel(host_group)
        self._device = device
        self._forced: AllReduceChoice = "nccl"
        self._sums: dict[Algorithm, SumInPlace] = {
            "nccl": partial(dist.all_reduce, group=device_group)
        }
        self._warm: set[Algorithm] = set()
        self.fabric = self._survey()

    def prefer(self, forced: AllReduceChoice) -> None:
        self._forced = forced
        if self._needs("multimem", "two-shot"):
            self._open_symmetric_memory()
        if self._needs("nccl-window"):
            self._open_window()
        if self._needs("lamport"):
            self._open_lamport()
        # NCCL connects at its first call, which must not fall inside a graph capture.
        for algorithm, sum_in_place in self._sums.items():
            if algorithm not in self._warm:
                sum_in_place(torch.zeros(64, dtype=torch.bfloat16, device=self._device))
        self._warm = set(self._sums)
        torch.cuda.synchronize(self._device)

    def sum_in_place(self, tensor: torch.Tensor) -> Algorithm:
        # Another rank's tensor may lie elsewhere, so the address must not sway the choice. A
        # misaligned tensor is summed in a copy instead.
        aligned = tensor.clone() if tensor.data_ptr() % 16 else tensor
        dtype = _DTYPE_NAMES.get(tensor.dtype, "other")
        algorithm = choose_all_reduce(self.fabric, dtype, tensor.nbytes, forced=self._forced)
        self._sums[algorithm](aligned)
        if aligned is not tensor:
            tensor.copy_(aligned)
        return algorithm

    def _needs(self, *algorithms: Algorithm) -> bool:
        return not self._sums.keys() & set(algorithms) and any(
            choose_all_reduce(self.fabric, dtype, 16, forced=self._forced) in algorithms
            for dtype in _DTYPE_NAMES.values()
        )

    def _survey(self) -> Fabric:
        index = self._device.index
        mine = _Member(
            host=socket.gethostname(),
            device=index,
            compute_capability=torch.cuda.get_device_capability(index)[0],
            multicast=has_multicast(index),
            nccl_version=nccl_version() if is_installed("nccl.core") else 0,
        )
        members = self._gather(mine)
        peer_access = all(member.host == mine.host for member in members) and all(
            member.device == index or torch.cuda.can_device_access_peer(index, member.device)
            for member in members
        )
        own_cards = len({member.device for member in members}) == len(members)
        return Fabric(
            world_size=len(members),
            compute_capability=min(member.compute_capability for member in members),
            multicast=own_cards and all(member.multicast for member in members),
            peer_access=all(self._gather(peer_access)),
            custom_kernels=False,
            nccl_version=min(member.nccl_version for member in members),
        )

    def _gather(self, value: Any) -> list[Any]:
        payloads = self._channel.all_gather(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(payload, type=type(value)) for payload in payloads]

    def _open_symmetric_memory(self) -> None:
        symm_mem = import_module("torch.distributed._symmetric_memory")
        buffer = symm_mem.empty(self.fabric.symmetric_bytes, dtype=torch.uint8, device=self._device)
        handle = symm_mem.rendezvous(buffer, self._host_group)
        name = self._host_group.group_name
        two_shot = torch.ops.symm_mem.two_shot_all_reduce_
        self._sums["two-shot"] = _staged(buffer, lambda staged: two_shot(staged, "sum", name))
        # A device may claim multicast and still be refused it, say for want of a fabric manager.
        if self.fabric.multicast and all(self._gather(handle.multicast_ptr != 0)):
            multimem = torch.ops.symm_mem.multimem_all_reduce_
            self._sums["multimem"] = _staged(buffer, lambda staged: multimem(staged, "sum", name))
        else:
            self.fabric = msgspec.structs.replace(self.fabric, multicast=False)

    def _open_window(self) -> None:
        nccl = import_module("nccl.core")
        rank, size = self._channel.rank, self._channel.size
        unique_id = self._channel.all_gather(bytes(nccl.get_unique_id()) if rank == 0 else b"")[0]
        communicator = nccl.Communicator.init(size, rank, nccl.UniqueId.from_bytes(unique_id))
        buffer = nccl.torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=self._device)
        window = communicator.register_window(buffer, nccl.WindowFlag.COLL_SYMMETRIC)
        if not all(self._gather(bool(window.handle))):
            # Registration can succeed and do nothing, as under NCCL_CUMEM_ENABLE=0.
            self.fabric = msgspec.structs.replace(self.fabric, nccl_version=0)
            return

        def sum_in_window(staged: torch.Tensor) -> None:
            stream = torch.cuda.current_stream(self._device).cuda_stream
            communicator.allreduce(staged, staged, nccl.SUM, stream=stream)

        self._sums["nccl-window"] = _staged(buffer, sum_in_window)

    def _open_lamport(self) -> None:
        from pdsim_backends.lamport.group import LamportAllReduce

        lamport = LamportAllReduce(self._host_group, self._device, LAMPORT_BYTES)

        def sum_in_place(tensor: torch.Tensor) -> None:
            lamport.raise_if_timed_out()
            lamport.all_reduce(tensor)

        self._sums["lamport"] = sum_in_place


def _staged(buffer: torch.Tensor, sum_in_place: SumInPlace) -> SumInPlace:
    """Every rank sums at the start of its buffer, as symmetric kernels require."""

    def through_buffer(tensor: torch.Tensor) -> None:
        staged = buffer[: tensor.nbytes].view(tensor.dtype)
        staged.copy_(tensor.view(-1))
        sum_in_place(staged)
        tensor.view(-1).copy_(staged)

    return through_buffer


def has_multicast(device_index: int) -> bool:
    cuda = torch._C._autograd.DeviceType.CUDA
    return torch._C._distributed_c10d._SymmetricMemory.has_multicast_support(cuda, device_index)


def nccl_version() -> int:
    major, minor, patch = import_module("torch.cuda.nccl").version()[:3]
    return int(major * 10000 + minor * 100 + patch)
