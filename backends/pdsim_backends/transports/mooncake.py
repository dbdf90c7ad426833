"""Mooncake's transfer engine: one-sided batch writes and reads over TCP, CUDA IPC or RDMA."""

import json
import os
import time
from collections.abc import Callable
from importlib import import_module
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import msgspec
import torch

from pdsim.core.errors import InputError
from pdsim_backends.ipc.addresses import url_host
from pdsim_backends.transports.mover import MoverConfig, allocate
from pdsim_backends.transports.region import Region, pieces
from pdsim_backends.transports.sizes import Space

DEVICES_VARIABLE = "PDSIM_MOONCAKE_DEVICES"  # RDMA devices, such as mlx5_0,mlx5_1

# The engine picks its transport by these, whatever protocol it is asked for.
_SWITCHES = {"tcp": "MC_FORCE_TCP", "nvlink_intra": "MC_INTRANODE_NVLINK"}
_LOOPBACK = "127.0.0.1"
_PEER_MEMORY_MODULES = (Path("/sys/module/nvidia_peermem"), Path("/sys/module/nv_peer_mem"))
# A timeout gives the same status as a dead peer, but cancels nothing. Only its slowness tells it
# apart: MC_TRANSFER_TIMEOUT is 30 s by default, and never under 5.
_TIMED_OUT_AFTER_S = 4
_MOST_PIECES = 1024  # in one batch; the TCP transport fails a batch that overflows its queue


class _PeerInfo(msgspec.Struct, array_like=True):
    session: str
    bases: dict[Space, int]


class MooncakeMover:
    def __init__(self, config: MoverConfig, protocol: str) -> None:
        for switch in _SWITCHES.values():
            os.environ.pop(switch, None)
        if protocol in _SWITCHES:
            os.environ[_SWITCHES[protocol]] = "1"
        # A writer caches a peer by host and port, and a new process may draw a dead one's port.
        # On loopback each can have a host of its own.
        host = (
            str(IPv4Address(config.host) + config.process)
            if config.host == _LOOPBACK
            else config.host
        )
        os.environ["MC_TCP_BIND_ADDRESS"] = host
        mooncake = import_module("mooncake.engine")
        self._engine = mooncake.TransferEngine()
        devices = ",".join(rdma_devices())
        # Asked for a transport that it cannot provide, the engine installs TCP and reports success.
        if protocol == "rdma":
            _require_adapters(self._engine)
        if protocol == "nvlink_intra" and not getattr(mooncake, "SUPPORT_INTRA_NVLINK", False):
            raise InputError(
                "this build of Mooncake has no intra-node transport; install its CUDA build, or "
                "use `--transport mooncake`"
            )
        if self._engine.initialize(url_host(host), "P2PHANDSHAKE", protocol, devices):
            raise InputError(
                f"Mooncake could not start its {protocol} transport on {host}; "
                "run `pdsim doctor`, or use `--transport gloo`"
            )
        self.memory = allocate(config)
        self._device = config.device
        self._bases = {space: memory.data_ptr() for space, memory in self.memory.items()}
        for memory in self.memory.values():
            if self._engine.register_memory(memory.data_ptr(), memory.nbytes):
                raise InputError(
                    f"Mooncake could not register {memory.nbytes} bytes on {memory.device} for "
                    f"{protocol}; {_registration_advice(protocol, memory.device)}"
                )
        session = f"{url_host(host)}:{self._engine.get_rpc_port()}"
        self.peer_info = msgspec.msgpack.encode(_PeerInfo(session, self._bases))
        self._peers: dict[int, _PeerInfo] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        self._peers[process] = msgspec.msgpack.decode(peer_info, type=_PeerInfo)

    def unlink(self, process: int) -> None:
        del self._peers[process]

    def move(self, process: int, source: Region, target: Region) -> bool | None:
        return self._transfer(self._engine.batch_transfer_sync_write, process, source, target)

    def fetch(self, process: int, source: Region, target: Region) -> bool | None:
        return self._transfer(self._engine.batch_transfer_sync_read, process, target, source)

    def _transfer(
        self, operation: Callable[..., int], process: int, own: Region, theirs: Region
    ) -> bool | None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        peer = self._peers[process]
        local, remote, lengths = pieces(own, theirs)
        local += self._bases[own.space]
        remote += peer.bases[theirs.space]
        for first in range(0, len(lengths), _MOST_PIECES):
            batch = [
                part[first : first + _MOST_PIECES].tolist() for part in (local, remote, lengths)
            ]
            began_s = time.monotonic()
            if operation(peer.session, *batch):
                return None if time.monotonic() - began_s > _TIMED_OUT_AFTER_S else False
        return True


def rdma_devices() -> list[str]:
    """Those that the user has named; none means all."""
    return os.environ.get(DEVICES_VARIABLE, "").replace(",", " ").split()


def _require_adapters(engine: Any) -> None:
    named = rdma_devices()
    topology = json.loads(engine.get_local_topology(",".join(named))) or {}
    found = {name for tiers in topology.values() for tier in tiers for name in tier}
    if unknown := [name for name in named if name not in found]:
        problem = f"no active RDMA adapter named {', '.join(unknown)}, which {DEVICES_VARIABLE} has"
    elif not found:
        problem = "no active RDMA adapter"
    else:
        return
    raise InputError(
        f"Mooncake finds {problem}; check with `ibv_devinfo`, or use `--transport mooncake` for TCP"
    )


def _registration_advice(protocol: str, device: torch.device) -> str:
    if protocol != "rdma":
        return "lower max_total_tokens, or use another `--transport`"
    if device.type == "cuda" and not any(map(Path.exists, _PEER_MEMORY_MODULES)):
        return (
            "the nvidia_peermem kernel module, through which an adapter reaches GPU memory, is not "
            "loaded; run `sudo modprobe nvidia_peermem`"
        )
    return "raise the limit on locked memory (`ulimit -l`), or lower max_total_tokens"
