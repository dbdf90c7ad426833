"""The bundled protocol that a scenario's keys select."""

from typing import Any

from pdsim.protocols.barriers import CounterBarrier, PhaseBarrier, RoundFlag, SignalPad
from pdsim.protocols.calls import family
from pdsim.protocols.flashinfer.protocol import FlashInfer
from pdsim.protocols.lamport import Lamport
from pdsim.protocols.model import Protocol
from pdsim.protocols.ring import Ring
from pdsim.protocols.window import Windows
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol import ProtocolScenario, RingScenario

_FAMILIES: dict[str, type[Protocol[Any]]] = {
    "lamport": Lamport,
    "phase": PhaseBarrier,
    "counter": CounterBarrier,
    "signal-pad": SignalPad,
    "flag": RoundFlag,
}


def bundled_protocol(scenario: ProtocolScenario) -> type[Protocol[Any]]:
    if isinstance(scenario, AllReduceScenario):
        return FlashInfer if scenario.kernels else _FAMILIES[family(scenario.algorithm)]
    return Ring if isinstance(scenario, RingScenario) else Windows
