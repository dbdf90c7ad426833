"""NIXL over UCX: one-sided reads and writes of lists of descriptors."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
import torch

from pdsim.core.errors import InputError
from pdsim_backends.transports.mover import MoverConfig, allocate
from pdsim_backends.transports.region import Offsets, Region, pieces
from pdsim_backends.transports.sizes import Space

# NIXL's Python agent fixes this at 0, which makes the progress thread spin on a whole core. So the
# agent is made from the bindings, and its thread sleeps until UCX has an event.
_PROGRESS_SLEEP_US = 100_000
_TIMEOUT_S = 30  # NIXL has none of its own
_LEAST_POLL_S, _MOST_POLL_S = 2e-5, 1e-3


class _Buffer(msgspec.Struct, array_like=True):
    base: int
    gpu: int | None  # None for host memory


class _PeerInfo(msgspec.Struct, array_like=True):
    name: str
    metadata: bytes
    buffers: dict[Space, _Buffer]


class NixlMover:
    def __init__(self, config: MoverConfig, nixl: ModuleType) -> None:
        self._nixl, self._device = nixl, config.device
        self._errors = tuple(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error"))
        self._agent_lock = threading.Lock()
        self.memory = allocate(config)
        self._buffers = {
            space: _Buffer(memory.data_ptr(), memory.device.index if memory.is_cuda else None)
            for space, memory in self.memory.items()
        }
        os.environ.pop("NIXL_ETCD_ENDPOINTS", None)  # the launcher introduces the ranks
        name = f"pdsim-{config.process}"
        settings = nixl.nixlAgentConfig()
        settings.useProgThread, settings.pthrDelay = True, _PROGRESS_SLEEP_US
        settings.useListenThread, settings.syncMode = False, nixl.NIXL_THREAD_SYNC_STRICT
        try:
            self._agent = nixl.nixlAgent(name, settings)
            self._agent.createBackend("UCX", {})
            for space, buffer in self._buffers.items():
                whole = buffer.base, self.memory[space].nbytes, buffer.gpu or 0, ""
                self._agent.registerMem(nixl.nixlRegDList(self._segment(buffer), [whole]), [])
        except self._errors as error:
            raise InputError(
                f"NIXL could not start UCX and register the pool on {config.device} ({error}); "
                "check UCX_TLS and UCX_NET_DEVICES, or use another `--transport`"
            ) from error
        own = _PeerInfo(name, self._agent.getLocalMD(), self._buffers)
        self.peer_info = msgspec.msgpack.encode(own)
        self._peers: dict[int, _PeerInfo] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        peer = self._peers[process] = msgspec.msgpack.decode(peer_info, type=_PeerInfo)
        self._call(self._agent.loadRemoteMD, peer.metadata)

    def unlink(self, process: int) -> None:
        # The agent has forgotten the peer already if a transfer found it dead.
        with suppress(self._nixl.nixlNotFoundError):
            self._call(self._agent.invalidateRemoteMD, self._peers.pop(process).name)

    def move(self, process: int, source: Region, target: Region) -> bool | None:
        return self._transfer(self._nixl.NIXL_WRITE, self._peers[process], source, target)

    def fetch(self, process: int, source: Region, target: Region) -> bool | None:
        return self._transfer(self._nixl.NIXL_READ, self._peers[process], target, source)

    def _transfer(
        self, operation: Any, peer: _PeerInfo, own: Region, theirs: Region
    ) -> bool | None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        own_offsets, their_offsets, lengths = pieces(own, theirs)
        local = self._descriptors(self._buffers[own.space], own_offsets, lengths)
        remote = self._descriptors(peer.buffers[theirs.space], their_offsets, lengths)
        try:
            handle = self._call(
                self._agent.createXferReq, operation, local, remote, peer.name, b"", []
            )
        except self._errors:
            return False
        try:
            landed = self._see_through(handle)
        except self._errors:
            landed = False
        if landed is not None:  # or else UCX still uses the handle
            with suppress(*self._errors):
                self._call(self._agent.releaseXferReq, handle)
        return landed

    def _see_through(self, handle: int) -> bool | None:
        status, began_s = self._call(self._agent.postXferReq, handle, b""), time.monotonic()
        while status == self._nixl.NIXL_IN_PROG:
            if (waited_s := time.monotonic() - began_s) > _TIMEOUT_S:
                return None
            time.sleep(min(max(waited_s / 8, _LEAST_POLL_S), _MOST_POLL_S))
            status = self._call(self._agent.getXferStatus, handle)
        return bool(status == self._nixl.NIXL_SUCCESS)

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        """The agent takes one call at a time, and `releaseXferReq` keeps the GIL while it waits
        for its turn. That would stop the scheduler, and with it the renewal of leases.
        """
        with self._agent_lock:
            return method(*arguments)

    def _descriptors(self, buffer: _Buffer, offsets: Offsets, lengths: Offsets) -> Any:
        devices = np.full_like(lengths, buffer.gpu or 0)
        rows = np.stack([offsets + buffer.base, lengths, devices], axis=1).astype(np.uint64)
        return self._nixl.nixlXferDList(self._segment(buffer), rows)

    def _segment(self, buffer: _Buffer) -> Any:
        return self._nixl.DRAM_SEG if buffer.gpu is None else self._nixl.VRAM_SEG
