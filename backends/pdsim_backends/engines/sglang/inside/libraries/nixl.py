"""NIXL's agent: in memory, or the real one behind the gate. Device memory is host memory here."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pdsim_backends.engines.sglang.inside.gate import gate_here, strand_here
from pdsim_backends.engines.sglang.inside.libraries.sockets import new_port
from pdsim_backends.engines.sglang.inside.libraries.writes import Pieces, Writes


def stand_in() -> ModuleType:
    module = ModuleType("nixl._api")
    vars(module).update(
        nixl_agent=Agent,
        nixl_agent_config=dict,
        nixl_thread_sync_t=SimpleNamespace(NIXL_THREAD_SYNC_STRICT=None),
    )
    return module


@dataclass
class _Descriptors:
    """Rows of address, length and device, and maybe of stride and count."""

    rows: Any
    real: Any
    peer: str = ""

    def pick(self, indices: Any) -> list[tuple[int, int]]:
        rows, indices = self.rows.astype(np.int64), np.asarray(indices, np.int64)
        if rows.shape[1] == 3:
            return list(zip(rows[indices, 0].tolist(), rows[indices, 1].tolist(), strict=True))
        ends = np.cumsum(rows[:, 4])
        picked = np.searchsorted(ends, indices, side="right")
        start, size, _, stride, count = rows[picked].T
        starts = start + (indices - ends[picked] + count) * stride
        return list(zip(starts.tolist(), size.tolist(), strict=True))


@dataclass
class _Transfer:
    peer: str
    pieces: Pieces
    real: Any
    state: str = "PROC"


class Agent:
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self._gate = gate = gate_here()
        self._writes = gate.part(Writes)
        self._peers: set[str] = set()
        self._real: Any = None
        self.name = name if gate.spec.is_real else f"agent-{new_port(gate)}"
        if gate.spec.is_real:
            api = import_module("nixl._api")
            self._real = api.nixl_agent(name, api.nixl_agent_config(backends=[]))
        self._writes.open_session(self.name)

    def create_backend(self, backend: str, parameters: dict[str, str]) -> None:
        if self._real:
            self._real.create_backend(backend)

    def get_plugin_list(self) -> list[str]:
        return ["UCX"]

    def get_agent_metadata(self) -> bytes:
        return self._real.get_agent_metadata() if self._real else self.name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        name = self._real.add_remote_agent(metadata) if self._real else metadata
        self._peers.add(name := name.decode() if isinstance(name, bytes) else name)
        return str(name)

    def check_remote_metadata(self, name: str) -> bool:
        return name in self._peers

    def remove_remote_agent(self, name: str) -> None:
        self._peers.discard(name)
        if self._real:
            self._real.remove_remote_agent(name)

    def register_memory(self, regions: list[tuple[int, int, int, str]], kind: str) -> Any:
        self._writes.register((start, size) for start, size, *_ in regions)
        return self._real.register_memory(regions, "DRAM") if self._real else regions

    def get_xfer_descs(self, rows: Any, kind: str) -> _Descriptors:
        return _Descriptors(rows, self._real and self._real.get_xfer_descs(rows, "DRAM"))

    def prep_xfer_dlist(self, peer: str, rows: Any, kind: str) -> _Descriptors:
        rows = rows.rows if isinstance(rows, _Descriptors) else rows
        return _Descriptors(
            rows, self._real and self._real.prep_xfer_dlist(peer, rows, "DRAM"), peer
        )

    def initialize_xfer(
        self, operation: str, source: _Descriptors, target: _Descriptors, peer: str
    ) -> _Transfer:
        real = self._real and self._real.initialize_xfer(operation, source.real, target.real, peer)
        everything = range(len(source.rows))
        return _Transfer(peer, _paired(source.pick(everything), target.pick(everything)), real)

    def make_prepped_xfer(
        self, operation: str, source: _Descriptors, sources: Any, target: _Descriptors, targets: Any
    ) -> _Transfer:
        real = self._real and self._real.make_prepped_xfer(
            operation, source.real, sources, target.real, targets
        )
        return _Transfer(target.peer, _paired(source.pick(sources), target.pick(targets)), real)

    def transfer(self, transfer: _Transfer) -> str:
        rid = strand_here().rid

        def real() -> bool:
            state = self._real.transfer(transfer.real)
            while state == "PROC":
                state = self._real.check_xfer_state(transfer.real)
            return bool(state == "DONE")

        def carry() -> None:
            ok = self._writes.make(rid, transfer.peer, transfer.pieces, real)
            transfer.state = "DONE" if ok else "ERR"

        if transfer.pieces:
            self._gate.spawn("write", carry)
        else:
            transfer.state = "DONE"
        return transfer.state

    def check_xfer_state(self, transfer: _Transfer) -> str:
        return transfer.state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._gate.refuse(f"it used nixl_agent.{name}")


def _paired(sources: list[tuple[int, int]], targets: list[tuple[int, int]]) -> Pieces:
    return [(source, to, size) for (source, size), (to, _) in zip(sources, targets, strict=True)]
