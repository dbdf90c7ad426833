"""Gives each tensor of a group to the all-reduce that is chosen for it.

Everything is allocated and registered before a run, by all ranks together. A buffer that grew on
demand would be registered by only some of them, which hangs.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch
from msgspec.structs import replace
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _get_process_group_store

from pdsim.core.errors import InputError
from pdsim.protocols.choice import CUSTOM_BYTES, Algorithm, Fabric, choose_all_reduce
from pdsim.scenario.schema import AllReduceChoice
from pdsim_backends.groups.fabric import has_multicast as has_multicast
from pdsim_backends.groups.fabric import nccl_version as nccl_version
from pdsim_backends.groups.fabric import survey_gpus
from pdsim_backends.groups.reducers import shm
from pdsim_backends.groups.reducers.custom import open_custom
from pdsim_backends.groups.reducers.lamport import LamportReducer
from pdsim_backends.groups.reducers.mooncake import MooncakeReducer
from pdsim_backends.groups.reducers.plain import OrderedReducer, ProcessGroupReducer
from pdsim_backends.groups.reducers.reducer import DTYPE_NAMES, Reducer, gather
from pdsim_backends.groups.reducers.symmetric import open_symmetric_memory, open_window
from pdsim_backends.ipc.channel import Channel
from pdsim_backends.ipc.shared_memory import share_memory

TIMEOUT_VARIABLE = "PDSIM_ALL_REDUCE_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 30
_POOL_ALIGNMENT_BYTES = 512

Empty = Callable[[Sequence[int], torch.dtype], Tensor]


class RanksMissing(TimeoutError):
    """An all-reduce gave up on these ranks of its group. No sum of the group's holds after it."""

    def __init__(self, algorithm: str, ranks: list[int]) -> None:
        super().__init__(f"the {algorithm} all-reduce gave up on ranks {ranks} of its group")
        self.algorithm = algorithm
        self.ranks = ranks


class DeviceAllReduce:
    def __init__(
        self, host_group: Any, device_group: Any, device: torch.device, host: str = "127.0.0.1"
    ) -> None:
        self._host_group = host_group
        self._device_group = device_group
        self._channel = Channel(host_group)
        self._device = device
        self._host = host
        self._forced: AllReduceChoice = "nccl"
        self._timeout_s = _timeout_s()
        self._reducers: dict[Algorithm, Reducer] = {}
        self._pool_used_bytes = 0
        self.why_no_custom = ""
        if device.type == "cuda":
            self.fabric = survey_gpus(self._channel, device.index)
        else:
            size = self._channel.size
            self.fabric = Fabric(world_size=size, compute_capability=0, multicast=False)

    def prefer(self, forced: AllReduceChoice) -> None:
        """Opening an algorithm may show that the group lacks it, which changes the choice."""
        self._forced, self._timeout_s = forced, _timeout_s()
        while unopened := self._choices() - self._reducers.keys():
            self._open(min(unopened, key=get_args(Algorithm).index))
        if self.why_no_custom and forced in ("custom", "quick"):
            raise InputError(f"all_reduce: {forced} cannot start: {self.why_no_custom}")

    def sum(self, tensor: Tensor) -> tuple[Tensor, Algorithm]:
        """Of a contiguous tensor, which it may overwrite."""
        # Another rank's tensor may lie elsewhere, so the address must not sway the choice. A
        # misaligned tensor is summed in a copy instead.
        flat = tensor.view(-1).clone() if tensor.data_ptr() % 16 else tensor.view(-1)
        algorithm = self._choose(tensor.dtype, tensor.nbytes)
        reducer = self._reducers[algorithm]
        total = reducer.sum(flat, self._timeout_s).view(tensor.shape)
        if ranks := reducer.missing_ranks():
            raise RanksMissing(algorithm, ranks)
        return total, algorithm

    def raise_if_timed_out(self) -> None:
        # The custom kernels' three uses share one report, which goes under the name in use.
        for algorithm in sorted(self._reducers, key=lambda name: name != self._forced):
            if ranks := self._reducers[algorithm].missing_ranks():
                raise RanksMissing(algorithm, ranks)

    @contextmanager
    def symmetric_pool(self) -> Iterator[Empty]:
        used_bytes = self._pool_used_bytes
        try:
            yield self._empty
        finally:
            self._pool_used_bytes = used_bytes

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size_bytes, start = math.prod(shape) * dtype.itemsize, self._pool_used_bytes
        pool = self._reducers[self._choose(dtype, size_bytes)].pool
        if pool is None or start + size_bytes > len(pool):
            return torch.empty(shape, dtype=dtype, device=self._device)
        self._pool_used_bytes += size_bytes + -size_bytes % _POOL_ALIGNMENT_BYTES
        return pool[start : start + size_bytes].view(dtype).view(tuple(shape))

    def _choose(self, dtype: torch.dtype, size_bytes: int) -> Algorithm:
        name = DTYPE_NAMES.get(dtype, "other")
        return choose_all_reduce(self.fabric, name, size_bytes, forced=self._forced)

    def _choices(self) -> set[Algorithm]:
        """Any other size gets what one of these does: empty, whole packets, or not."""
        return {self._choose(dtype, size) for dtype in DTYPE_NAMES for size in (0, 4, 16)}

    def _open(self, algorithm: Algorithm) -> None:
        channel, device, fabric = self._channel, self._device, self.fabric
        match algorithm:
            case "nccl" | "gloo":
                self._adopt({algorithm: ProcessGroupReducer(self._device_group)})
            case "custom" | "deterministic" | "quick" if (
                device.type == "cuda" and fabric.has_custom
            ):
                try:
                    self._adopt(open_custom(channel, device, fabric))
                except InputError as error:
                    self.why_no_custom = str(error)
                    self.fabric = replace(fabric, custom_kernels=False)
            case "deterministic":
                self._adopt({algorithm: OrderedReducer(self._device_group)})
            case "multimem" | "two-shot":
                self._adopt(open_symmetric_memory(self._host_group, device, fabric.symmetric_bytes))
                self.fabric = replace(fabric, multicast="multimem" in self._reducers)
            case "nccl-window":
                if window := open_window(channel, device):
                    self._adopt({algorithm: window})
                else:
                    self.fabric = replace(fabric, nccl_version=0)
            case "lamport":
                self._adopt({algorithm: LamportReducer(self._host_group, device, self._timeout_s)})
            case "mooncake":
                store = PrefixStore("mooncake", _get_process_group_store(self._host_group))
                reducer = MooncakeReducer(channel, store, self._host, device, self._timeout_s)
                self._adopt({algorithm: reducer})
            case "shm":
                if memory := share_memory(channel, shm.AREA_BYTES):
                    self._adopt({algorithm: shm.ShmReducer(memory)})
                else:
                    self.fabric = replace(fabric, peer_access=False)

    def _adopt(self, reducers: dict[Algorithm, Reducer]) -> None:
        """Each must first get a known sum right, since a driver can claim peer access that does not
        work. That is also when NCCL connects, which must not fall inside a graph capture.
        """
        rank, size = self._channel.rank, self._channel.size
        for algorithm, reducer in reducers.items():
            for elements in (64, CUSTOM_BYTES // 4) if algorithm == "custom" else (64,):
                # Powers of two, which even `quick` carries exactly, and small enough for bf16.
                term = 2.0 ** (rank % 2)
                terms = torch.full((elements,), term, dtype=torch.bfloat16, device=self._device)
                total = reducer.sum(terms, max(self._timeout_s, _DEFAULT_TIMEOUT_S))
                if not all(gather(self._channel, bool((total.cpu() == size + size // 2).all()))):
                    raise InputError(f"the {algorithm} all-reduce got a trial sum wrong")
        self._reducers |= reducers


def _timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_S)
    try:
        if 0 < float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}")
