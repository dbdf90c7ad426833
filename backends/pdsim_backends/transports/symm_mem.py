"""torch symmetric memory: a writer maps each peer's pool, and copies into it."""

from importlib import import_module

import torch
import torch.distributed as dist

from pdsim_backends.transports.mover import MoverConfig, SideStream
from pdsim_backends.transports.region import Region, copy
from pdsim_backends.transports.sizes import Space


class SymmetricMover:
    """Collective over the default process group, which holds every rank of both sides."""

    def __init__(self, config: MoverConfig) -> None:
        symm_mem = import_module("torch.distributed._symmetric_memory")
        self._device = config.device
        self.memory: dict[Space, torch.Tensor] = {
            space: symm_mem.empty(size_bytes, dtype=torch.uint8, device=config.device)
            for space, size_bytes in config.sizes_bytes.items()
        }
        self._handles = {
            space: symm_mem.rendezvous(memory, dist.group.WORLD)
            for space, memory in self.memory.items()
        }
        self.peer_info = str(dist.get_rank()).encode()
        self._peers: dict[int, tuple[dict[Space, torch.Tensor], SideStream]] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        mapped = {
            space: handle.get_buffer(int(peer_info), self.memory[space].shape, torch.uint8)
            for space, handle in self._handles.items()
        }
        self._peers[process] = mapped, SideStream(self._device)

    def unlink(self, process: int) -> None:
        del self._peers[process]

    def move(self, process: int, source: Region, target: Region) -> bool:
        mapped, stream = self._peers[process]
        with stream.finished():
            copy(source, self.memory[source.space], target, mapped[target.space])
        return True

    def fetch(self, process: int, source: Region, target: Region) -> bool:
        mapped, stream = self._peers[process]
        with stream.finished():
            copy(source, mapped[source.space], target, self.memory[target.space])
        return True
