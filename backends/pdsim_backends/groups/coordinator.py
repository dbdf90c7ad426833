"""Collectives and point-to-point on tensors, for one group of ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from pdsim.scenario.schema import AllReduceChoice
from pdsim_backends.groups.all_reduce import DeviceAllReduce
from pdsim_backends.ipc.channel import NO_TIMEOUT, Channel


class _Entry(msgspec.Struct, array_like=True):
    """One key of a tensor dict: a plain value, or the description of a tensor that follows."""

    key: str
    value: Any = None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    on_host: bool = False


class GroupCoordinator:
    """A device group (NCCL, or gloo on a CPU) and its gloo twin. Ranks count within the group.

    Device work goes on the current stream. Objects are plain data: nothing is pickled.
    """

    def __init__(self, members: Sequence[int], device: torch.device) -> None:
        """Collective over `members`, which are ranks of the default process group."""
        self.members = list(members)
        self.size = len(members)
        self.rank = self.members.index(dist.get_rank())
        self.device = device
        self.all_reduces: Counter[str] = Counter()  # calls, by algorithm
        self._chooser: DeviceAllReduce | None = None
        if self.size > 1:
            self.host_group = self.new_group("gloo")
            self.device_group = self.new_group("nccl" if device.type == "cuda" else "gloo")
            self._objects = Channel(self.host_group)

    def prefer(self, all_reduce: AllReduceChoice) -> None:
        """Collective: set up what this choice needs. Until then every all-reduce is NCCL's."""
        self.all_reduces.clear()
        if self.size > 1 and self.device.type == "cuda":
            if self._chooser is None:
                self._chooser = DeviceAllReduce(self.host_group, self.device_group, self.device)
            self._chooser.prefer(all_reduce)

    def new_group(self, backend: str) -> Any:
        """One more group of the same ranks, for a thread that keeps an order of its own."""
        return dist.new_group(self.members, NO_TIMEOUT, backend, use_local_synchronization=True)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum. It may overwrite its argument."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        if self._chooser and tensor.is_cuda:
            self.all_reduces[self._chooser.sum_in_place(tensor)] += 1
        else:
            dist.all_reduce(tensor, group=self._group_for(tensor))
            self.all_reduces["nccl" if tensor.is_cuda else "gloo"] += 1
        return tensor

    def all_gather(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        if self.size == 1:
            return tensor
        return torch.cat(self._all_gather(tensor), dim)

    def all_gather_uneven(self, tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Rank r gives `sizes[r]` rows, which may be none."""
        self._check_sizes(sizes)
        if len(tensor) != sizes[self.rank]:
            raise ValueError(f"rank {self.rank} has {len(tensor)} rows, not {sizes[self.rank]}")
        if self.size == 1 or not any(sizes):
            return tensor
        parts = self._all_gather(_padded(tensor, max(sizes)))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def reduce_scatter(
        self, tensor: torch.Tensor, sizes: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Rank r gets its `sizes[r]` rows of the sum; equal shares by default."""
        sizes = [len(tensor) // self.size] * self.size if sizes is None else sizes
        self._check_sizes(sizes)
        if sum(sizes) != len(tensor):
            raise ValueError(f"{len(tensor)} rows do not split into {list(sizes)}")
        if self.size == 1 or not any(sizes):
            return tensor
        parts = [_padded(part, max(sizes)) for part in torch.split(tensor, list(sizes))]
        share = torch.empty_like(parts[0])
        dist.reduce_scatter(share, parts, group=self._group_for(tensor))
        return share[: sizes[self.rank]]

    def gather(self, tensor: torch.Tensor, to: int = 0, dim: int = 0) -> torch.Tensor | None:
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in self.members] if self.rank == to else None
        dist.gather(tensor, parts, group=self._group_for(tensor), group_dst=to)
        return torch.cat(parts, dim) if parts else None

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, group=self._group_for(tensor), group_src=source)
        return tensor

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        if self.size == 1:
            return value
        payload = msgspec.msgpack.encode(value) if self.rank == source else b""
        return msgspec.msgpack.decode(self._objects.all_gather(payload)[source])

    def barrier(self) -> None:
        """On the host: NCCL's barrier is an all-reduce that waits for the device too."""
        if self.size > 1:
            dist.barrier(self.host_group)

    def send_object(self, value: Any, to: int | None = None) -> None:
        """To the next rank of the ring, by default."""
        self._objects.send(self._peer(to, +1), msgspec.msgpack.encode(value))

    def recv_object(self, source: int | None = None) -> Any:
        return msgspec.msgpack.decode(self._objects.recv(self._peer(source, -1)))

    def send_tensor_dict(
        self,
        values: dict[str, Any],
        to: int | None = None,
        gather_group: "GroupCoordinator | None" = None,
    ) -> None:
        """If every rank of `gather_group` holds the same tensors, each sends only its slice."""
        to = self._peer(to, +1)
        self.send_object([_describe(key, value) for key, value in values.items()], to)
        for value in values.values():
            if isinstance(value, torch.Tensor) and value.numel():
                part = _own_slice(value.contiguous(), gather_group)
                dist.send(part, group=self._group_for(part), group_dst=to)

    def recv_tensor_dict(
        self, source: int | None = None, gather_group: "GroupCoordinator | None" = None
    ) -> dict[str, Any]:
        source = self._peer(source, -1)
        values: dict[str, Any] = {}
        for entry in msgspec.convert(self.recv_object(source), list[_Entry]):
            if not entry.dtype:
                values[entry.key] = entry.value
                continue
            device = "cpu" if entry.on_host else self.device
            tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device=device)
            if tensor.numel():
                part = _own_slice(tensor, gather_group)
                dist.recv(part, group=self._group_for(part), group_src=source)
                if gather_group and part.numel() < tensor.numel():
                    tensor = gather_group.all_gather(part).view(entry.shape)
            values[entry.key] = tensor
        return values

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in self.members]
        dist.all_gather(parts, tensor, group=self._group_for(tensor))
        return parts

    def _group_for(self, tensor: torch.Tensor) -> Any:
        return self.device_group if tensor.device.type == self.device.type else self.host_group

    def _peer(self, rank: int | None, step: int) -> int:
        peer = (self.rank + step) % self.size if rank is None else rank
        if peer == self.rank or not 0 <= peer < self.size:
            raise ValueError(f"rank {self.rank} of a group of {self.size} has no peer {peer}")
        return peer

    def _check_sizes(self, sizes: Sequence[int]) -> None:
        if len(sizes) != self.size:
            raise ValueError(f"{len(sizes)} sizes were given for a group of {self.size}")


def _padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros((rows - len(tensor), *tensor.shape[1:]))])


def _describe(key: str, value: Any) -> _Entry:
    if not isinstance(value, torch.Tensor):
        return _Entry(key, value)
    dtype = str(value.dtype).removeprefix("torch.")
    return _Entry(key, None, dtype, tuple(value.shape), value.is_cpu)


def _own_slice(tensor: torch.Tensor, group: GroupCoordinator | None) -> torch.Tensor:
    if group is None or tensor.numel() % group.size:
        return tensor
    return tensor.view(group.size, -1)[group.rank]
