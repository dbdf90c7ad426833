"""Mooncake's process group, which drops a rank that fails and carries on with the rest."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store, _DistributedBackendOptions

from pdsim_backends.groups.reducers.reducer import Reducer, on_every_rank
from pdsim_backends.ipc.channel import NO_TIMEOUT, Channel
from pdsim_backends.requirements import INSTALL_GPU
from pdsim_backends.transports.mooncake import rdma_devices
from pdsim_backends.transports.mover import SideStream


class MooncakeReducer(Reducer):
    """A process can have only one. It keeps the timeout that it was made with.

    Do not replay a graph that holds it on the default stream.
    """

    def __init__(
        self, channel: Channel, store: Store, host: str, device: torch.device, timeout_s: float
    ) -> None:
        self._stream = SideStream(device)
        # Its older kernels, which are its default, cannot add fp16.
        os.environ.setdefault("MOONCAKE_PG_PREFERRED_GPU_COLLECTIVE_BACKEND", "new")
        mooncake = on_every_rank(channel, _import_process_group)
        mooncake.set_host_ip(host)
        mooncake.set_collective_timeout_us(round(timeout_s * 1e6))
        if devices := rdma_devices():
            mooncake.set_device_filter(devices)
        # Mooncake keeps the mask current. On the host, it is read without waiting for the device.
        self._active_ranks = torch.ones(channel.size, dtype=torch.int32)
        # Not through `new_group`: Mooncake takes its first group's ranks to be the global ones.
        options = _DistributedBackendOptions()
        options.store, options.group_id, options.timeout = store, "pdsim", NO_TIMEOUT
        options.group_rank, options.group_size = channel.rank, channel.size
        self._group = mooncake.createMooncakeBackend(
            options, mooncake.MooncakeBackendOptions(self._active_ranks)
        )

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        if torch.cuda.is_current_stream_capturing():
            self._group.allreduce([tensor]).wait()
            return tensor
        # Its kernel spins while a thread of its own copies the bytes, over TCP on the default
        # stream. That copy would hang behind the kernel, or behind the next one as it is loaded.
        torch.cuda.current_stream(tensor.device).synchronize()
        with self._stream.finished():
            self._group.allreduce([tensor]).wait()
        return tensor

    def missing_ranks(self) -> list[int]:
        """A sum without a rank is of no use to tensor parallelism."""
        return [rank for rank, active in enumerate(self._active_ranks.tolist()) if not active]


def _import_process_group() -> Any:
    try:
        return import_module("mooncake.pg")
    except ImportError as error:
        raise ImportError(
            f"Mooncake's process group does not load ({error}); it needs {INSTALL_GPU}, nvcc "
            "and ninja"
        ) from error
