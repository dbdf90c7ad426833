"""Collectives and point-to-point on tensors, for one group of ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from pdsim.scenario.schema import AllReduceChoice
from pdsim_backends.groups.all_reduce import DeviceAllReduce, Empty
from pdsim_backends.ipc.channel import NO_TIMEOUT
from pdsim_backends.ipc.ring import open_channel
from pdsim_backends.transports.catalog import MOONCAKE_WARNING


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

    def __init__(
        self, members: Sequence[int], device: torch.device, host: str = "127.0.0.1"
    ) -> None:
        """Collective over `members`, which are ranks of the default process group. `host` is the
        address at which they reach this one.
        """
        self._host = host
        self.members = list(members)
        self.size = len(members)
        self.rank = self.members.index(dist.get_rank())
        self.device = device
        self.all_reduces: Counter[str] = Counter()  # calls, by algorithm
        self._chooser: DeviceAllReduce | None = None
        if self.size > 1:
            self.host_group = self.new_group("gloo")
            self.device_group = self.new_group("nccl" if device.type == "cuda" else "gloo")
            self.channel = open_channel(self.host_group)

    def prefer(self, all_reduce: AllReduceChoice) -> None:
        """Collective: set up what this choice needs. Until then, NCCL or gloo does every sum."""
        self.all_reduces.clear()
        if self.size > 1:
            if self._chooser is None:
                self._chooser = DeviceAllReduce(
                    self.host_group, self.device_group, self.device, self._host
                )
            self._chooser.prefer(all_reduce)

    def new_group(self, backend: str) -> Any:
        """One more group of the same ranks, for a thread that keeps an order of its own."""
        return dist.new_group(self.members, NO_TIMEOUT, backend, use_local_synchronization=True)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum. It may overwrite its argument."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        if tensor.device.type != self.device.type:
            dist.all_reduce(tensor, group=self.host_group)
        elif self._chooser:
            tensor, algorithm = self._chooser.sum(tensor)
            self.all_reduces[algorithm] += 1
        else:
            dist.all_reduce(tensor, group=self.device_group)
            self.all_reduces["nccl" if tensor.is_cuda else "gloo"] += 1
        return tensor

    def raise_if_timed_out(self) -> None:
        """Call it once the device has finished, and before trusting a sum: a kernel gives up long
        after its launch has returned, and a replayed graph has no launch at all.
        """
        if self._chooser:
            self._chooser.raise_if_timed_out()

    @contextmanager
    def symmetric_pool(self) -> Iterator[Empty]:
        """Gives `empty(shape, dtype)`, for tensors that `all_reduce` sums without a copy.

        Every rank must ask for the same ones in the same order. They last until the block ends, and
        so may their sums. Where there is no pool, or no room in it, they are ordinary tensors.
        """
        if self._chooser:
            with self._chooser.symmetric_pool() as empty:
                yield empty
        else:
            yield lambda shape, dtype: torch.empty(shape, dtype=dtype, device=self.device)

    def notes(self) -> list[str]:
        """For a run's result."""
        notes = []
        if self._chooser and self._chooser.why_no_custom:
            notes.append(f"the custom all-reduce could not start: {self._chooser.why_no_custom}")
        if "mooncake" in self.all_reduces:
            notes.append(MOONCAKE_WARNING)
        return notes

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
        return msgspec.msgpack.decode(self.channel.broadcast(payload, source))

    def all_gather_object(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        payloads = self.channel.all_gather(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(payload) for payload in payloads]

    def broadcast_tensor_dict(
        self, values: dict[str, Any] | None, source: int = 0
    ) -> dict[str, Any]:
        """Only the source's `values` are read."""
        own = values or {} if self.rank == source else {}
        entries = self.broadcast_object([_describe(*item) for item in own.items()], source)
        return {
            key: self.broadcast(value, source) if _has_elements(value) else value
            for key, value in (own if self.rank == source else self._allocate(entries)).items()
        }

    def barrier(self) -> None:
        """On the host: NCCL's barrier is an all-reduce that waits for the device too."""
        if self.size > 1:
            dist.barrier(self.host_group)

    def send(self, tensor: torch.Tensor, to: int | None = None) -> None:
        """To the next rank of the ring, by default."""
        dist.send(tensor.contiguous(), group=self._group_for(tensor), group_dst=self._peer(to, +1))

    def recv(self, tensor: torch.Tensor, source: int | None = None) -> torch.Tensor:
        """Into `tensor`, which is contiguous."""
        dist.recv(tensor, group=self._group_for(tensor), group_src=self._peer(source, -1))
        return tensor

    def send_object(self, value: Any, to: int | None = None) -> None:
        self.channel.send(self._peer(to, +1), msgspec.msgpack.encode(value))

    def recv_object(self, source: int | None = None) -> Any:
        return msgspec.msgpack.decode(self.channel.recv(self._peer(source, -1)))

    def send_tensor_dict(
        self,
        values: dict[str, Any],
        to: int | None = None,
        gather_group: "GroupCoordinator | None" = None,
    ) -> None:
        """If every rank of `gather_group` holds the same tensors, each sends only its slice."""
        to = self._peer(to, +1)
        self.send_object([_describe(key, value) for key, value in values.items()], to)
        for tensor in filter(_has_elements, values.values()):
            self.send(_own_slice(tensor.contiguous(), gather_group), to)

    def recv_tensor_dict(
        self, source: int | None = None, gather_group: "GroupCoordinator | None" = None
    ) -> dict[str, Any]:
        source = self._peer(source, -1)
        values = self._allocate(self.recv_object(source))
        for key, tensor in values.items():
            if _has_elements(tensor):
                part = self.recv(_own_slice(tensor, gather_group), source)
                if gather_group and part.numel() < tensor.numel():
                    values[key] = gather_group.all_gather(part).view(tensor.shape)
        return values

    def _allocate(self, entries: Any) -> dict[str, Any]:
        def value_of(entry: _Entry) -> Any:
            if not entry.dtype:
                return entry.value
            device = "cpu" if entry.on_host else self.device
            return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device=device)

        return {entry.key: value_of(entry) for entry in msgspec.convert(entries, list[_Entry])}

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


def _has_elements(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0


def _describe(key: str, value: Any) -> _Entry:
    if not isinstance(value, torch.Tensor):
        return _Entry(key, value)
    dtype = str(value.dtype).removeprefix("torch.")
    return _Entry(key, None, dtype, tuple(value.shape), value.is_cpu)


def _own_slice(tensor: torch.Tensor, group: GroupCoordinator | None) -> torch.Tensor:
    if group is None or tensor.numel() % group.size:
        return tensor
    return tensor.view(group.size, -1)[group.rank]
