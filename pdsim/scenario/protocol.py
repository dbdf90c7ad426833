"""The other flag-protocol scenarios, and the table of all their kinds."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from pdsim.core.keys import Keys
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import ProtocolScenario, Ranks

__all__ = ["PROTOCOL_KINDS", "ProtocolScenario"]

PoolPackets = Annotated[int, Meta(ge=0, le=4096)]


class PoolStep(Keys):
    """Either `allocate` with `packets`, or `all_reduce`; both name a tensor."""

    allocate: str | None = None
    packets: PoolPackets | tuple[PoolPackets, ...] = 1  # for all ranks, or rank by rank
    all_reduce: str | None = None


class WindowScenario(ProtocolScenario, tag="window", frozen=True):
    ranks: Ranks = 2
    steps: Annotated[tuple[PoolStep, ...], Meta(max_length=1000)] = (
        PoolStep(allocate="x"),
        PoolStep(all_reduce="x"),
    )
    segment_packets: Annotated[int, Meta(ge=1, le=4096)] = 2
    initial_segments: Annotated[int, Meta(ge=0, le=64)] = 0  # registered by all ranks at the start
    late_segments: Literal["window", "local"] = "window"
    allocation_may_fail: bool = False
    vote: bool = False  # agree that every rank's allocation succeeded before registering


class RingScenario(ProtocolScenario, tag="ring", frozen=True):
    readers: Ranks = 2
    chunks: Annotated[int, Meta(ge=1, le=64)] = 2
    messages: Annotated[int, Meta(ge=1, le=10_000)] = 5
    fences: bool = True
    publish: Literal["reset-then-written", "written-then-reset"] = "reset-then-written"


class CustomScenario(ProtocolScenario, tag="protocol", frozen=True):
    protocol: str = ""  # file.py:Name
    ranks: Ranks = 2
    parameters: dict[str, Any] = field(default_factory=dict)


PROTOCOL_KINDS: dict[str, type[ProtocolScenario]] = {
    "allreduce": AllReduceScenario,
    "window": WindowScenario,
    "ring": RingScenario,
    "protocol": CustomScenario,
}
