"""NCCL and gloo, made to look one-sided.

Each pair of ranks has communicators of its own, and the receiver a thread that serves them. A
write is a header that says where the bytes go, the bytes, and an acknowledgement. Headers and host
memory travel on gloo, so no NCCL kernel waits on the GPU for a write that may never come.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from pdsim_backends.ipc.channel import NO_TIMEOUT, Channel
from pdsim_backends.transports.mover import MoverConfig, SideStream, allocate
from pdsim_backends.transports.region import Region, copy
from pdsim_backends.transports.sizes import Space

_WRITER, _RECEIVER = 0, 1
_STAGING_BYTES = {"cpu": 4 * 2**20, "cuda": 128 * 2**20}  # on a CPU, small enough to stay in cache
_DATA_TAG = 1


class _Header(msgspec.Struct, array_like=True):
    target: Region
    packed: bool


class TwoSidedMover:
    peer_info = b""

    def __init__(self, config: MoverConfig, use_nccl: bool) -> None:
        self.memory = allocate(config)
        self._config = config
        self._use_nccl = use_nccl
        self._pairs: dict[int, _Pair] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        name = "kv/{}/{}".format(*sorted((process, self._config.process)))
        pair = _Pair(
            self._config, PrefixStore(name, self._config.store), self.memory, self._use_nccl
        )
        if self._use_nccl and self._config.device.type == "cuda":
            pair.connect_nccl()
        if self._config.writes:
            self._pairs[process] = pair
        else:
            threading.Thread(target=pair.receive_all, name="kv-receiver", daemon=True).start()

    def unlink(self, process: int) -> None:
        self._pairs.pop(process, None)

    def move(self, process: int, source: Region, target: Region) -> bool:
        try:
            self._pairs[process].write(source, target)
        except _PeerGone:
            return False
        return True

    def fetch(self, process: int, source: Region, target: Region) -> bool:
        raise NotImplementedError("only the receiver of a write has a thread that serves it")


class _PeerGone(Exception):
    pass


@contextlib.contextmanager
def _on_the_wire() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # all that gloo raises for a closed connection
        raise _PeerGone from error


class _Pair:
    def __init__(
        self, config: MoverConfig, store: Store, memory: dict[Space, torch.Tensor], use_nccl: bool
    ) -> None:
        self._rank = _WRITER if config.writes else _RECEIVER
        self._store = store
        self._device = config.device
        self._memory = memory
        self._gloo: Any = dist.ProcessGroupGloo(
            PrefixStore("gloo", store), self._rank, 2, NO_TIMEOUT
        )
        self._nccl: Any = None
        self._lock = config.nccl_lock if use_nccl else contextlib.nullcontext()
        self._channel = Channel(self._gloo)
        self._stream = SideStream(config.device)
        staging_bytes = _STAGING_BYTES[config.device.type]
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device=config.device)

    def connect_nccl(self) -> None:
        """NCCL connects at the first send, which is too slow to leave for a run."""
        store = PrefixStore("nccl", self._store)
        # torch deals streams from a small pool for each priority. In the default one, a send could
        # land on the stream of the forward pass, and queue behind its all-reduce.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        self._nccl = dist.ProcessGroupNCCL(store, self._rank, 2, options)
        with self._stream.finished():
            self._transfer(self._staging[: 2**20])

    def write(self, source: Region, target: Region) -> None:
        packed = not (source.is_contiguous and target.is_contiguous)
        with self._lock_for(source):
            with _on_the_wire():
                self._channel.send(_RECEIVER, msgspec.msgpack.encode(_Header(target, packed)))
            self._transfer_region(source, packed)
        with _on_the_wire():
            self._channel.recv(_RECEIVER)

    def receive_all(self) -> None:
        with contextlib.suppress(_PeerGone):
            while True:
                with _on_the_wire():
                    header = msgspec.msgpack.decode(self._channel.recv(_WRITER), type=_Header)
                with self._lock_for(header.target):
                    self._transfer_region(header.target, header.packed)
                with _on_the_wire():
                    self._channel.send(_WRITER, b"")

    def _lock_for(self, region: Region) -> contextlib.AbstractContextManager[object]:
        return self._lock if region.space == "kv" else contextlib.nullcontext()

    def _transfer_region(self, region: Region, packed: bool) -> None:
        memory = self._memory[region.space]
        with self._stream.finished():
            if not packed:
                self._transfer(region.flat_view(memory))
                return
            for part in region.split(len(self._staging)):
                if len(self._staging) < part.size_bytes:  # one row of a very large model
                    staged = self._staging.new_empty(part.size_bytes)
                else:
                    staged = self._staging[: part.size_bytes]
                if self._rank == _WRITER:
                    copy(part, memory, part.packed(), staged)
                self._transfer(staged)
                if self._rank == _RECEIVER:
                    copy(part.packed(), staged, part, memory)

    def _transfer(self, data: torch.Tensor) -> None:
        """Send it or receive it, as this end's part is."""
        sending = self._rank == _WRITER
        group, wire = self._gloo, data
        if data.is_cuda and self._nccl:
            group = self._nccl
        elif data.is_cuda:
            wire = data.cpu() if sending else torch.empty_like(data, device="cpu")
        with _on_the_wire():
            (group.send if sending else group.recv)([wire], 1 - self._rank, _DATA_TAG).wait()
        if wire is not data and not sending:
            data.copy_(wire)
