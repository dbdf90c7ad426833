"""Variations of an all-reduce scenario that put the keys which the user changed to the test.

`sanitize: false` is harmless until an input is -0.0. So each such key states what it needs, and a
search adds that if the user left it open, or else reports the key as not exercised.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import json, structs

from pdsim.core.errors import InputError
from pdsim.protocols.calls import Call, family, plan_calls
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import ProtocolScenario

DEFAULTS = AllReduceScenario()
LAMPORT_KEYS = ("buffers", "clear", "clear_extent", "poll", "compare", "sentinel", "sanitize")
KERNEL_KEYS = ("kernel_family", "token_packets", "cluster_size", "multiprocessors", "fp32_acc")


@dataclass(frozen=True)
class Probe:
    scenario: AllReduceScenario
    changes: str
    purpose: str

    @classmethod
    def of(cls, keys: AllReduceScenario, changes: dict[str, Any], purpose: str) -> "Probe":
        said = [
            f"{key}={json.encode(value).decode()}"
            for key, value in changes.items()
            if value != getattr(keys, key)
        ]
        scenario = structs.replace(keys, **changes, schedule=(), delays=())
        return cls(scenario, " ".join(said).replace('"', ""), purpose)

    @property
    def reason(self) -> str:
        return f"This is with {self.changes}, chosen to exercise {self.purpose}."


@dataclass(frozen=True)
class _Need:
    keys: tuple[str, ...]
    met: bool
    lacking: str
    changes: dict[str, Any] = field(default_factory=dict)  # that would meet it


def changed_keys(keys: AllReduceScenario) -> list[str]:
    return [key for key in keys.__struct_fields__ if getattr(keys, key) != getattr(DEFAULTS, key)]


def plan_probes(keys: ProtocolScenario) -> tuple[list[Probe], list[str]]:
    """The scenarios to search after the given one, and the changed keys that none exercises."""
    if not isinstance(keys, AllReduceScenario):
        return [], []
    changed = changed_keys(keys)
    unexercised: dict[str, list[str]] = {}
    for need in _unused(keys):
        for key in need.keys:
            if key in changed and not need.met:
                unexercised.setdefault(key, [need.lacking])
    in_use = [key for key in changed if key not in unexercised]
    probes = []
    for need in _needs(keys):
        wanting = [key for key in need.keys if key in in_use]
        if need.met or not wanting:
            continue
        probe = Probe.of(keys, need.changes, ", ".join(wanting))
        # A patch may be written for the given sizes and blocks alone.
        free = keys.probes and not keys.patches and not set(need.changes) & set(changed)
        if keys.kernels and keys.probes and need.changes:  # their own probes cover all these
            continue
        if need.changes and free and is_valid(probe.scenario):
            probes.append(probe)
        else:
            for key in wanting:
                hint = f" (try {probe.changes})" if probe.changes else ""
                unexercised.setdefault(key, []).append(need.lacking + hint)
    return probes, [f"{key}: {'; '.join(reasons)}" for key, reasons in unexercised.items()]


def is_valid(keys: AllReduceScenario) -> bool:
    try:
        plan_calls(keys)
    except InputError:
        return False
    return True


def _unused(keys: AllReduceScenario) -> Iterator[_Need]:
    """Keys that the chosen kernels never read."""
    kind = family(keys.algorithm)
    if keys.kernels:
        modelled = ("blocks", "arrival_counter", "round_state", "pdl_wait", "fast_math", "release")
        fixed = {*LAMPORT_KEYS, *modelled, "flag_tables"} - {"sentinel"}  # which the fill uses too
        yield _Need(tuple(sorted(fixed)), False, "the real kernels decide it")
        fusion = ("multiprocessors", "fp32_acc", "trigger_completion_at_end")
        yield _Need(fusion, keys.kernel_family == "fusion", "only the fusion kernels have it")
        return
    yield _Need(KERNEL_KEYS, False, "it is for real kernels, and --kernels names none")
    without = f"{keys.algorithm} does not use it"
    yield _Need((*LAMPORT_KEYS, "fill"), kind == "lamport", without)
    yield _Need(("flag_tables",), kind in ("counter", "flag"), without)
    yield _Need(("round_state",), kind in ("lamport", "flag"), without)
    two_shot = any(call.two_shot for call in _calls(keys))
    releases = kind in ("phase", "signal-pad") or (kind == "counter" and two_shot)
    yield _Need(("release",), releases, without)
    reads_round = kind == "phase" or (kind in ("lamport", "flag") and keys.round_state == "device")
    yield _Need(("arrival_counter",), reads_round, "the kernels read no control words")
    yield _Need(("clear_extent",), keys.clear == "next-call", "each call clears its own packets")
    yield _Need(("poll",), keys.poll != "first-word" or keys.tearing == "word", "no packet tears")


def _needs(keys: AllReduceScenario) -> Iterator[_Need]:
    calls = _calls(keys)
    sizes = [call.packets for call in calls]
    tests = ("sanitize", "sentinel", "compare", "fast_math", "poll")
    for inputs in ("signed-zeros", "positive-zeros", "subnormals"):
        met = keys.inputs in (inputs, "mixed")
        yield _Need(tests, met, f"no inputs are {inputs.replace('-', ' ')}", {"inputs": inputs})
    # A buffer is used by a large call, cleared during a small one, and used by a large one again.
    span = keys.buffers
    regrows = any(
        sizes[at + 1] < min(sizes[at], sizes[at + span]) for at in range(len(sizes) - span)
    )
    changing = (2, *[1] * max(span - 1, 1), 2, 1)
    lacking = "no buffer is reused by a large call after a small one has cleared it"
    yield _Need(("clear_extent", "clear", "buffers"), regrows, lacking, {"calls": changing})
    several = any(call.blocks > 1 for call in calls)
    yield _Need(("arrival_counter",), several, "no kernel has two blocks", {"blocks": 2})
    yield _Need(("flag_tables", "pdl"), len(calls) > 1, "there is one call")
    overlap = ("pdl_wait", "trigger_completion_at_end")
    yield _Need(overlap, keys.pdl and len(calls) > 1, "no kernels overlap", {"pdl": True})
    graphs = [call.graph for call in calls if call.graph]
    yield _Need(("round_state",), len(set(graphs)) < len(graphs), "no graph is replayed")
    yield _Need(
        ("restore",), "restore" in plan_calls(keys), "`calls` has no checkpoint and restore"
    )
    oversized = max(sizes) > (keys.workspace_packets or max(sizes))
    yield _Need(("validate_size",), oversized, "no call is larger than `workspace_packets`")
    streams = len({call.stream for call in calls}) > 1
    yield _Need(("workspace_per_stream",), streams, "all calls are on one stream")
    yield _Need(("dirty_word",), keys.allocator != "zeroed", "the allocator zeroes all memory")
    larger = (keys.world_size or keys.ranks) > keys.ranks
    yield _Need(("rendezvous",), larger, "`world_size` is no larger than the group")
    lacks = keys.multicast_support not in (True, (True,) * keys.ranks)
    yield _Need(("multicast_query",), lacks, "every card has multicast")


def _calls(keys: AllReduceScenario) -> list[Call]:
    return [entry for entry in plan_calls(keys) if isinstance(entry, Call)]
