"""Several hosts. Under torchrun every process runs the same command and becomes one rank.

The process with RANK 0 is the launcher too. It alone judges the run and prints the result.
"""

import os
import socket
from typing import NoReturn

import msgspec

from pdsim.core.errors import InputError
from pdsim_backends.node.records import HostPort


class Torchrun:
    def __init__(self) -> None:
        from torch.distributed.rendezvous import rendezvous

        self._store, self.rank, self._world_size = next(rendezvous("env://"))
        self._key = f"pdsim/launcher/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.store_address: HostPort = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Connecting a datagram socket sends nothing; it only picks the interface.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(self.store_address)
            self.host: str = probe.getsockname()[0]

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
