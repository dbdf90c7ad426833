"""Several hosts. Under torchrun every process runs the same command and becomes one rank.

The process with RANK 0 is the launcher too. It alone judges the run and prints the result.
"""

import os
import socket
from collections.abc import Iterable
from typing import NoReturn

import msgspec

from pdsim.core.errors import InputError
from pdsim_backends.ipc.addresses import is_loopback
from pdsim_backends.node.records import HostPort


class Route(msgspec.Struct):
    """From one process to the master, as that process sees it."""

    own: str
    master: str


def reachable_address(route: Route, all_routes: Iterable[Route]) -> str:
    """On the master, its own name may resolve to loopback, as Debian has it. Then the other hosts,
    if there are any, know its real address.
    """
    if not is_loopback(route.own):
        return route.own
    return next((each.master for each in all_routes if not is_loopback(each.master)), route.own)


def _route_to(master: HostPort) -> Route:
    candidates = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(candidates, key=lambda each: each[0] != socket.AF_INET)
    # Connecting a datagram socket sends nothing; it only picks the interface.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return Route(probe.getsockname()[0], probe.getpeername()[0])


class Torchrun:
    def __init__(self) -> None:
        from torch.distributed.rendezvous import rendezvous

        self._store, self.rank, self._world_size = next(rendezvous("env://"))
        self._key = f"pdsim/launcher/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.store_address: HostPort = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        route = _route_to(self.store_address)
        self._store.set(f"{self._key}/route/{self.rank}", msgspec.json.encode(route))
        keys = (f"{self._key}/route/{rank}" for rank in range(self._world_size))
        routes = (msgspec.json.decode(self._store.get(key), type=Route) for key in keys)
        self.host = reachable_address(route, routes)

    @classmethod
    def detect(cls) -> "Torchrun | None":
        return cls() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def check(self, ranks: int) -> None:
        if ranks != self._world_size:
            raise InputError(
                f"the scenario has {ranks} ranks, but torchrun started {self._world_size}; "
                f"make --nnodes times --nproc-per-node {ranks}"
            )

    def invite(self, launcher: HostPort, token: str) -> None:
        self._store.set(self._key, msgspec.json.encode((launcher, token)))

    def serve(self, use_gpu: bool) -> NoReturn:
        from pdsim_backends.worker.main import serve

        launcher, token = msgspec.json.decode(self._store.get(self._key), type=tuple[HostPort, str])
        os.dup2(2, 1)  # the result is alone on the standard output
        serve(launcher, token, self.rank, use_gpu)
