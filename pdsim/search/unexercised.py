"""The pieces of a user's patches that a search never ran, and what would reach each."""

from collections.abc import Container

from pdsim.engine.parts import engine_base
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.policy import Policy
from pdsim.patches import (
    Adapters,
    HostTier,
    HybridMemory,
    KVHolder,
    KVReader,
    KVReceiver,
    KVSender,
    Priorities,
    PullRouter,
    RecomputingScheduler,
    Speculation,
)
from pdsim.patches.load import load_parts
from pdsim.scenario.features import Feature, features_of
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Scenario

_DP_ATTENTION = "enable_dp_attention: true, with dp_size and tp_size 2"
_KEYS = {
    "dp_sync": _DP_ATTENTION,
    "share": "tp_size: 2",
    "normal_loop": "disable_overlap_schedule: true",
    "overlap_loop": "disable_overlap_schedule: false",
    "discard_ended": "decode.disable_overlap_schedule: false",
    "choose_by_cache": "router.policy: cache_aware, with prefill.replicas: 2",
    "cache_prefix": "prefill.disable_radix_cache: false",
}
_FEATURES: dict[type, tuple[set[Feature], str]] = {
    Speculation: ({"speculation"}, "speculative: {}"),
    HybridMemory: ({"window", "state"}, "model: toy-swa, or toy-hybrid"),
    HostTier: ({"host_tier"}, "prefill.enable_hierarchical_cache: true"),
    Adapters: ({"lora"}, "lora: {}"),
    Priorities: ({"priority"}, "priority: {}"),
}
_FAULTS = {
    "abort": "abort abort_leg on_cancel",
    "flush_cache": "control on_control can_flush flush_cache flush",
    "fail_write": "on_write_failed",
    "timeout_write": "outwait_write",
    "crash": "on_replica_down on_peer_dead",
}


def unexercised(scenario: Scenario, pieces_run: Container[str]) -> list[str]:
    return [
        f"{label} never ran; {_advice(scenario, part, name)}"
        for label, (part, name) in load_parts(scenario).own_pieces.items()
        if label not in pieces_run
    ]


def _advice(scenario: Scenario, mixin: type, name: str) -> str:
    part, keys = engine_base(mixin), scenario.fuzz
    if part is PipelineScheduler and scenario.prefill.pp_size == 1:
        return "it needs prefill.pp_size: 2"
    if (needed := _FEATURES.get(part)) and needed[0].isdisjoint(
        features_of(scenario, load_model(scenario))
    ):
        return f"it needs {needed[1]}"
    if keys_of_mode := _mode_needed(scenario, part):
        return f"it needs {keys_of_mode}"
    if name in _KEYS:
        return f"it needs {_KEYS[name]}"
    if part is Policy and max(scenario.prefill.replicas, scenario.decode.replicas) == 1:
        return "it needs prefill.replicas: 2"
    for kind, names in _FAULTS.items():
        is_drawn = keys.max_faults and (keys.fault_kinds is None or kind in keys.fault_kinds)
        if name in names.split() and not is_drawn:
            return f"it needs {kind} among fuzz.fault_kinds, and fuzz.max_faults above 0"
    return "search for longer with --examples, or pin the keys that lead to it in fuzz.ranges"


def _mode_needed(scenario: Scenario, part: type) -> str | None:
    if scenario.transfer.pulls:
        return "transfer.mode: push" if part in (KVSender, KVReceiver) else None
    is_of_pull = part in (PullRouter, KVHolder, KVReader, RecomputingScheduler)
    return "transfer.mode: pull" if is_of_pull else None
