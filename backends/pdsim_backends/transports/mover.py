"""What a transport has to provide."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch._C._distributed_c10d import Store

from pdsim_backends.transports.region import Region
from pdsim_backends.transports.sizes import Space


@dataclass(frozen=True)
class MoverConfig:
    """Which rank a mover serves, and how much it must hold."""

    process: int  # unique among all that one launcher ever starts
    writes: bool  # prefill writes, and decode is written to
    host: str
    device: torch.device
    store: Store
    sizes_bytes: dict[Space, int]
    # NCCL may deadlock unless every GPU runs its communicators' operations in one order. So a rank
    # holds this while any is on its device. The sender takes its own before the receiver does, and
    # data only ever flows to a later stage or to decode, so no ring of ranks waits on itself.
    nccl_lock: AbstractContextManager[object] = field(default_factory=threading.Lock)


class Mover(Protocol):
    """It owns the memory that peers write to and read, for as long as the process lives."""

    @property
    def memory(self) -> dict[Space, torch.Tensor]:
        """Flat bytes."""

    @property
    def peer_info(self) -> bytes:
        """What a peer needs in order to reach it."""

    def link(self, process: int, peer_info: bytes) -> None:
        """Called once for each rank of the other side. Both ends call it, in the same order."""

    def unlink(self, process: int) -> None:
        """The peer is dead."""

    def move(self, process: int, source: Region, target: Region) -> bool | None:
        """Blocks until the bytes have landed, or cannot. None if it timed out, and they still may.

        One thread at a time for each peer.
        """

    def fetch(self, process: int, source: Region, target: Region) -> bool | None:
        """The same, from the peer's memory to this one's. Only if its kind `reads`."""


def allocate(config: MoverConfig) -> dict[Space, torch.Tensor]:
    devices = {"kv": config.device, "slots": torch.device("cpu")}
    return {
        space: torch.empty(size_bytes, dtype=torch.uint8, device=devices[space])
        for space, size_bytes in config.sizes_bytes.items()
    }


class SideStream:
    """Work that waits for no forward pass, and has finished when its block ends."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def finished(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)
        with self._stream:
            yield
        self._stream.synchronize()
