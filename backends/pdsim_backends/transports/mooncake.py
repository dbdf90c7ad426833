"""Mooncake's transfer engine: one-sided batch writes over TCP, CUDA IPC or RDMA."""

import os
from importlib import import_module
from ipaddress import IPv4Address

import msgspec
import torch

from pdsim.core.errors import InputError
from pdsim_backends.transports.mover import MoverConfig, allocate
from pdsim_backends.transports.region import Region, pieces
from pdsim_backends.transports.sizes import Space

DEVICES_VARIABLE = "PDSIM_MOONCAKE_DEVICES"  # RDMA devices, such as mlx5_0,mlx5_1

# The engine picks its transport by these, whatever protocol it is asked for.
_SWITCHES = {"tcp": "MC_FORCE_TCP", "nvlink_intra": "MC_INTRANODE_NVLINK"}
_LOOPBACK = "127.0.0.1"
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
        self._engine = import_module("mooncake.engine").TransferEngine()
        devices = os.environ.get(DEVICES_VARIABLE, "")
        if self._engine.initialize(host, "P2PHANDSHAKE", protocol, devices):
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
                    f"{protocol}; lower max_total_tokens, or use another `--transport`"
                )
        session = f"{host}:{self._engine.get_rpc_port()}"
        self.peer_info = msgspec.msgpack.encode(_PeerInfo(session, self._bases))
        self._peers: dict[int, _PeerInfo] = {}

    def link(self, process: int, peer_info: bytes) -> None:
        self._peers[process] = msgspec.msgpack.decode(peer_info, type=_PeerInfo)

    def unlink(self, process: int) -> None:
        del self._peers[process]

    def move(self, process: int, source: Region, target: Region) -> bool:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        peer = self._peers[process]
        sources, targets, lengths = pieces(source, target)
        sources += self._bases[source.space]
        targets += peer.bases[target.space]
        for first in range(0, len(lengths), _MOST_PIECES):
            batch = [
                part[first : first + _MOST_PIECES].tolist() for part in (sources, targets, lengths)
            ]
            if self._engine.batch_transfer_sync_write(peer.session, *batch):
                return False
        return True
