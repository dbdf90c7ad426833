"""Mooncake's transfer engine: in memory, or the real one behind the gate."""

from importlib import import_module
from types import ModuleType
from typing import Any

from pdsim_backends.engines.sglang.inside.gate import gate_here, strand_here
from pdsim_backends.engines.sglang.inside.libraries.sockets import new_port
from pdsim_backends.engines.sglang.inside.libraries.writes import Writes


def stand_in() -> ModuleType:
    module = ModuleType("mooncake.engine")
    vars(module)["TransferEngine"] = TransferEngine
    return module


class TransferEngine:
    def __init__(self) -> None:
        self._gate = gate = gate_here()
        self._writes = gate.part(Writes)
        # Importing it starts threads, so a process that will fork must not.
        self._real: Any = gate.spec.is_real and import_module("mooncake.engine").TransferEngine()
        self._port = 0

    def initialize(self, host: str, *args: Any) -> int:
        status: int = self._real.initialize(host, *args) if self._real else 0
        self._port = self._real.get_rpc_port() if self._real else new_port(self._gate)
        self._writes.open_session(f"{host.partition(':')[0]}:{self._port}")
        return status

    def get_rpc_port(self) -> int:
        return self._port

    def register_memory(self, start: int, size: int) -> int:
        return self.batch_register_memory([start], [size])

    def batch_register_memory(self, starts: list[int], sizes: list[int]) -> int:
        self._writes.register(zip(starts, sizes, strict=True))
        return self._real.batch_register_memory(starts, sizes) if self._real else 0

    def transfer_sync_write(self, session: str, source: int, target: int, size: int) -> int:
        return self.batch_transfer_sync_write(session, [source], [target], [size])

    def batch_transfer_sync_write(
        self, session: str, sources: list[int], targets: list[int], sizes: list[int]
    ) -> int:
        """A chunk that SGLang writes layer by layer is one write to the faults."""

        def real() -> bool:
            return bool(self._real.batch_transfer_sync_write(session, sources, targets, sizes) == 0)

        strand, pieces = strand_here(), list(zip(sources, targets, sizes, strict=True))
        if not pieces:
            return 0
        key = session, self._writes.part_of(pieces)
        if strand.last_write and strand.last_write[:2] == key:
            ok = strand.last_write[2] and self._writes.land(session, pieces, real)
        else:
            ok = self._writes.make(strand.rid, session, pieces, real)
        strand.last_write = *key, ok
        return 0 if ok else -1

    def send_probe(self, session: str) -> int:
        if not self._writes.probe(session):
            return -1
        return self._real.send_probe(session) if self._real else 0
