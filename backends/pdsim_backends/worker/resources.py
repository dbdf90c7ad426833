"""What a rank keeps from one run to the next: its device, its groups and its transport."""

import os
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from pdsim.core.errors import InputError
from pdsim.scenario.deployment import Deployment
from pdsim_backends.executors.turns import Turns
from pdsim_backends.groups.layout import group_layout
from pdsim_backends.groups.parallel import ParallelGroups
from pdsim_backends.ipc.channel import NO_TIMEOUT
from pdsim_backends.ipc.ring import open_channel
from pdsim_backends.requirements import import_mooncake, import_nixl
from pdsim_backends.transports.catalog import TransportKind, find_transport
from pdsim_backends.transports.host_slots import HostSlotsMover
from pdsim_backends.transports.mooncake import MooncakeMover
from pdsim_backends.transports.mover import Mover, MoverConfig
from pdsim_backends.transports.nixl import NixlMover
from pdsim_backends.transports.symm_mem import SymmetricMover
from pdsim_backends.transports.two_sided import TwoSidedMover
from pdsim_backends.wire import PeerInfo, RankAssignment
from pdsim_backends.worker.network import choose_interface
from pdsim_backends.worker.pipeline import StageLink

_STORE_TIMEOUT = timedelta(minutes=30)  # a peer may be loading weights


class RankResources:
    """Collective over the assignment's world."""

    def __init__(self, assignment: RankAssignment, deployment: Deployment, host: str) -> None:
        os.environ.update(assignment.environment)
        choose_interface(host, under_torchrun=not isinstance(assignment.store, str))
        torch.set_num_threads(assignment.threads)
        self.assignment = assignment
        self.device = (
            torch.device("cpu") if assignment.gpu is None else torch.device("cuda", assignment.gpu)
        )
        if assignment.gpu is not None:
            torch.cuda.set_device(self.device)
        store = _open_store(assignment)
        dist.init_process_group(
            "gloo",
            timeout=NO_TIMEOUT,
            world_size=assignment.world_size,
            rank=assignment.world_rank,
            store=PrefixStore(assignment.world, store),
        )
        place = deployment.place(assignment.node)
        layout = place.layout
        self.groups = ParallelGroups(
            group_layout(layout.tp_size, layout.pp_size, layout.dp_size, ep_size=layout.ep_size),
            self.device,
            first_rank=assignment.world_rank - place.rank,
            host=host,
        )
        # The stream's thread keeps an order of its own.
        tp = self.groups.tp
        self.forward_channel = open_channel(tp.new_group("gloo")) if tp.size > 1 else None
        self.turns = Turns(Path(assignment.turns)) if assignment.turns else None
        nccl_lock, pp = threading.Lock(), self.groups.pp
        self.stage_link = StageLink(pp, nccl_lock) if pp.size > 1 else None
        sends_on_nccl = assignment.transport == "nccl" or pp.size > 1
        has_several = self.device.type == "cuda" and tp.size > 1 and sends_on_nccl
        self.forward_lock = nccl_lock if has_several else None
        writes = place.role == "prefill"
        config = MoverConfig(
            assignment.process, writes, host, self.device, store, assignment.sizes_bytes, nccl_lock
        )
        try:
            self.mover = open_mover(find_transport(assignment.transport), config)
        except torch.OutOfMemoryError as error:
            pool_gb = assignment.sizes_bytes["kv"] / 1e9
            raise InputError(
                f"{place.name} has no room for a KV pool of {pool_gb:.1f} GB "
                f"on {self.device}; lower {place.role}.max_total_tokens, or free the GPU"
            ) from error
        self._linked: set[int] = set()

    def link(self, peers: list[PeerInfo], alive: set[int]) -> None:
        """Everyone goes in the order of process numbers, so no ring of ranks waits on itself."""
        peer_infos = {peer_info.process: peer_info.transport for peer_info in peers}
        for process in self._linked - alive:
            self.mover.unlink(process)
        for process in sorted(peer_infos.keys() - self._linked):
            self.mover.link(process, peer_infos[process])
        self._linked = (self._linked & alive) | peer_infos.keys()


def open_mover(kind: TransportKind, config: MoverConfig) -> Mover:
    if kind.maps_peers:
        return HostSlotsMover(config, partial(_open_own_mover, kind))
    return _open_own_mover(kind, config)


def _open_own_mover(kind: TransportKind, config: MoverConfig) -> Mover:
    if kind.mooncake_protocol:
        import_mooncake("gpu" if config.device.type == "cuda" else "cpu")  # or say how to mend it
        return MooncakeMover(config, kind.mooncake_protocol)
    if kind.name == "nixl":
        return NixlMover(config, import_nixl())
    if kind.symmetric:
        return SymmetricMover(config)
    return TwoSidedMover(config, use_nccl=kind.name == "nccl")


def _open_store(assignment: RankAssignment) -> Store:
    if isinstance(assignment.store, str):
        store: Store = FileStore(assignment.store, -1)
        store.set_timeout(_STORE_TIMEOUT)
        return store
    return PrefixStore("pdsim", TCPStore(*assignment.store, timeout=_STORE_TIMEOUT))
