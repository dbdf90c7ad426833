"""Metadata slots in shared host memory, beside a mover that maps its peers' GPU memory.

On the device, each store and poll of a slot would be a copy that the scheduler waits for, and on a
shared card it waits for another process's time slice too: 2.4 ms each on an H100.
"""

import mmap
import os
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from pdsim_backends.transports.mover import Mover, MoverConfig
from pdsim_backends.transports.region import Region, copy


class _PeerInfo(msgspec.Struct, array_like=True):
    slots_path: str
    inner: bytes


class HostSlotsMover:
    """The memory has no name in any file system, so it goes when the last process does."""

    def __init__(self, config: MoverConfig, open_inner: Callable[[MoverConfig], Mover]) -> None:
        self._inner = open_inner(replace(config, sizes_bytes={"kv": config.sizes_bytes["kv"]}))
        descriptor = os.memfd_create("pdsim-slots")
        os.ftruncate(descriptor, config.sizes_bytes["slots"])
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.memory = {**self._inner.memory, "slots": _map(path)}
        self.peer_info = msgspec.msgpack.encode(_PeerInfo(path, self._inner.peer_info))
        self._peers: dict[int, torch.Tensor] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        peer = msgspec.msgpack.decode(peer_info, type=_PeerInfo)
        self._peers[process] = _map(peer.slots_path)
        self._inner.link(process, peer.inner)

    def unlink(self, process: int) -> None:
        del self._peers[process]
        self._inner.unlink(process)

    def move(self, process: int, source: Region, target: Region) -> bool | None:
        if source.space != "slots":
            return self._inner.move(process, source, target)
        copy(source, self.memory["slots"], target, self._peers[process])
        return True

    def fetch(self, process: int, source: Region, target: Region) -> bool | None:
        if source.space != "slots":
            return self._inner.fetch(process, source, target)
        copy(source, self._peers[process], target, self.memory["slots"])
        return True


def _map(path: str) -> torch.Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
