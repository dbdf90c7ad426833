"""The launches that a search of real kernels adds to the scenario's own.

Any line may have been edited, so they do not depend on which keys the user changed.
"""

from typing import Any

from pdsim.protocols.calls import Call, plan_calls
from pdsim.protocols.flashinfer.families import MOST_INTERPRETED_THREADS, family_of
from pdsim.protocols.probes import Probe, is_valid
from pdsim.scenario.allreduce import Algorithm, AllReduceScenario, CallKeys

_PAST_ONE_WARP = 34  # packets: threads 32 and up take another path through MNNVL's arrival
_NARROW: dict[str, Any] = {
    "workspace_packets": None,
    "token_packets": None,
    "cluster_size": 1,
    "inputs": "mixed",
}
_OVERLAPPING = _NARROW | {"pdl": True}


def kernel_probes(keys: AllReduceScenario) -> tuple[list[Probe], list[str]]:
    """The scenarios to search after the given one, and why any other is left out."""
    if not keys.probes:
        return [], []
    ranks, is_fusion = keys.ranks, keys.kernel_family == "fusion"
    first = _first_call(keys)
    two_shot = first.two_shot
    # Odd, so that two-shot's shares are uneven, and enough for two blocks of it.
    large = ranks + 1 if two_shot else 2
    # Each buffer comes back, larger after smaller and smaller after larger.
    changing = (large, 1, 1, large + 1, large, 1, large, large + 1)
    # An odd token leaves one of MNNVL's threads with nothing to send.
    split = {"cluster_size": 2, "token_packets": None if is_fusion else 5}
    plans: dict[str, dict[str, Any]] = {
        "changing sizes": _NARROW | {"calls": changing[:5]},
        "overlapping kernels": _OVERLAPPING | {"calls": changing},
        "several blocks to a token": _OVERLAPPING | split | {"calls": (large, 1, large, large)},
        "several warps": _OVERLAPPING | {"calls": (1, 1, 1, 1), "token_packets": _PAST_ONE_WARP},
    }
    if is_fusion:
        plans["fewer blocks than tokens"] = _OVERLAPPING | {
            "calls": (2 * large + 1, 1, large, 2 * large + 1),
            "multiprocessors": 2,
            "trigger_completion_at_end": two_shot,
        }
    if ranks == 2 and keys.world_size is None and isinstance(keys.multicast_support, bool):
        plans["more than one peer"] = _OVERLAPPING | {
            "ranks": 4,
            "calls": (5 if two_shot else 2, 1, 1, 2),
        }
    probes = [Probe.of(keys, {"algorithm": first.algorithm} | c, why) for why, c in plans.items()]
    reasons = list(map(why_left_out, probes))
    kept = [probe for probe, reason in zip(probes, reasons, strict=True) if not reason]
    return kept, list(filter(None, reasons))


def why_left_out(probe: Probe) -> str | None:
    if not is_valid(probe.scenario):
        return f"{probe.purpose}: {probe.changes} does not go with the scenario's other keys"
    if family_of(probe.scenario).threads > MOST_INTERPRETED_THREADS:
        return f"{probe.purpose}: at this many ranks it has too many threads to interpret"
    return None


def alternating_probe(keys: AllReduceScenario) -> tuple[Probe, Probe]:
    """The family's other kernel by itself, and then both on one workspace."""
    first = _first_call(keys)
    other: Algorithm = "lamport-one-shot" if first.two_shot else "lamport-two-shot"
    large = keys.ranks + 1
    sizes = (large, 1, 2, large, 1, large, large, 2, 1, large)
    turns = (0, 1, 0, 0, 1, 1, 0, 1, 0, 1)
    calls = tuple(
        CallKeys(n, algorithm=other) if t else n for n, t in zip(sizes, turns, strict=True)
    )
    both = {"algorithm": first.algorithm, "calls": calls}
    return (
        Probe.of(keys, _OVERLAPPING | {"algorithm": other, "calls": sizes}, other),
        Probe.of(keys, _OVERLAPPING | both, "both kernels on one workspace"),
    )


def _first_call(keys: AllReduceScenario) -> Call:
    return next(entry for entry in plan_calls(keys) if isinstance(entry, Call))
