"""The calls of an all-reduce scenario as its host code would issue them, or a refusal.

Every rank reads the same keys, so a refusal is the same on all of them and precedes any exchange.
"""

from dataclasses import dataclass, replace
from typing import Literal

from pdsim.core.problems import BadKey, KeyPath
from pdsim.protocols.ops import PACKET_BYTES
from pdsim.scenario.allreduce import Algorithm, AllReduceScenario, CallKeys


@dataclass(frozen=True)
class Call:
    number: int
    packets: int
    algorithm: Algorithm
    blocks: int
    stream: int
    graph: str | None
    # Kernel arguments, which a graph freezes: how often host code has run, and what it last issued.
    host_round: int
    host_previous: tuple[int, bool] | None  # its packets, and whether it was two-shot
    detached: bool = False  # the workspace's memory has been released
    grids: tuple[int, ...] = ()  # each rank's blocks, if they differ; `blocks` is then the most

    def on(self, rank: int) -> "Call":
        return replace(self, blocks=self.grids[rank]) if self.grids else self

    @property
    def two_shot(self) -> bool:
        return self.algorithm.endswith("two-shot")


Entry = Call | Literal["checkpoint", "restore"]


def family(algorithm: Algorithm) -> str:
    return algorithm.rsplit("-", 2)[0]


def plan_calls(keys: AllReduceScenario) -> list[Entry]:
    entries: list[Entry] = []
    graphs: dict[str, Call] = {}
    number = host_round = 0
    previous: tuple[int, bool] | None = None
    detached = False
    for index, given in enumerate(keys.calls):
        if isinstance(given, str):
            if detached != (given == "checkpoint"):  # a repeat returns at once
                entries.append(given)
                detached = not detached
            continue
        call = _resolve(keys, given, ("calls", index), (number, host_round, previous))
        if call.graph in graphs:
            captured = graphs[call.graph]
            if _shape(call) != _shape(captured):
                raise BadKey(
                    ("calls", index),
                    f"graph {call.graph!r} was captured with another size, "
                    "algorithm or grid; repeat those, or name a new graph",
                )
            call = replace(captured, number=number, stream=call.stream, detached=detached)
        elif detached:
            raise BadKey(("calls", index), "the workspace is detached; put `restore` before it")
        else:
            host_round, previous = host_round + 1, (call.packets, call.two_shot)
            if call.graph is not None:
                graphs[call.graph] = call
        entries.append(call)
        number += 1
    if not number:
        raise BadKey(("calls",), "there is no call; add a size in packets, such as 1")
    return entries


def uses_multicast(keys: AllReduceScenario) -> bool:
    lacking = [rank for rank, has in enumerate(multicast_support(keys)) if not has]
    if keys.multicast is True and lacking:
        raise BadKey(
            ("multicast",),
            f"the card of rank {lacking[0]} does not support it, so all {keys.ranks} "
            "ranks refuse; use `multicast: auto` or `false`",
        )
    return bool(keys.multicast) and not lacking


def multicast_support(keys: AllReduceScenario) -> tuple[bool, ...]:
    if isinstance(keys.multicast_support, bool):
        return (keys.multicast_support,) * keys.ranks
    if len(keys.multicast_support) != keys.ranks:
        raise BadKey(
            ("multicast_support",), f"give one value, or one for each of {keys.ranks} ranks"
        )
    return keys.multicast_support


def _shape(call: Call) -> tuple[int, Algorithm, int, tuple[int, ...]]:
    return call.packets, call.algorithm, call.blocks, call.grids


def _resolve(
    keys: AllReduceScenario,
    given: int | CallKeys,
    where: KeyPath,
    position: tuple[int, int, tuple[int, bool] | None],
) -> Call:
    call = CallKeys(packets=given) if isinstance(given, int) else given
    packets = _packets(call, where)
    if keys.validate_size and packets > (keys.workspace_packets or packets):
        raise BadKey(
            where,
            f"a message of {packets} packets is larger than the workspace of "
            f"{keys.workspace_packets}, so all ranks refuse; raise `workspace_packets`",
        )
    algorithm = call.algorithm or keys.algorithm
    if family(algorithm) != family(keys.algorithm) and not keys.kernels:
        raise BadKey(
            where,
            f"{algorithm} cannot share a workspace with {keys.algorithm}; "
            f"use a {family(keys.algorithm)} algorithm",
        )
    number, host_round, previous = position
    grid = keys.blocks if call.blocks is None else call.blocks
    grids = (grid,) * keys.ranks if isinstance(grid, int) else grid
    if len(grids) != keys.ranks:
        raise BadKey(
            ("blocks",) if call.blocks is None else (*where, "blocks"),
            f"give one number, or one for each of {keys.ranks} ranks",
        )
    resolved = Call(
        number, packets, algorithm, max(grids), call.stream, call.graph, host_round, previous
    )
    return replace(resolved, grids=grids) if len(set(grids)) > 1 else resolved


def _packets(call: CallKeys, where: KeyPath) -> int:
    if call.bytes is None:
        return call.packets or 1
    if call.packets is not None:
        raise BadKey(where, "give `packets` or `bytes`, not both")
    if call.bytes % PACKET_BYTES:
        raise BadKey(
            where,
            f"{call.bytes} bytes is misaligned, so all ranks refuse; "
            f"pad the message to a multiple of {PACKET_BYTES}",
        )
    return call.bytes // PACKET_BYTES
