"""Which features of the scheduler a scenario has on, their rare states, and which ones clash."""

from dataclasses import replace
from functools import lru_cache
from typing import Literal

from pdsim.core.keys import ROLES
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.problems import BadKey, KeyPath
from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.schema import Prefill, Scenario

Feature = Literal["speculation", "window", "state", "decode_cache", "host_tier", "lora", "priority"]

# What switches each on.
KEYS: dict[Feature, KeyPath] = {
    "speculation": ("speculative",),
    "window": ("model",),
    "state": ("model",),
    "decode_cache": ("decode", "enable_radix_cache"),
    "host_tier": ("prefill", "enable_hierarchical_cache"),
    "lora": ("lora",),
    "priority": ("priority",),
}
RARE_STATES: dict[Feature, tuple[str, ...]] = {
    "speculation": ("draft_rejected", "draft_cut_short", "draft_pool_full"),
    "window": ("window_pool_full", "window_checkpoint_hit", "window_checkpoint_evicted"),
    "state": ("state_slots_full", "state_checkpoint_hit", "state_checkpoint_evicted"),
    "decode_cache": ("decode_cache_hit", "decode_cache_full_hit"),
    "host_tier": (
        "host_write",
        "host_load",
        "host_evicted",
        "host_pool_full",
        "host_write_outlives_request",
        "host_load_abandoned",
    ),
    "lora": ("adapter_evicted", "adapter_slots_full"),
    "priority": ("priority_overtook", "priority_preempted"),
}
_PLAIN_PREFILL = Prefill()


def features_of(scenario: Scenario, model: Model) -> frozenset[Feature]:
    on: dict[Feature, object] = {
        "speculation": scenario.speculative,
        "decode_cache": scenario.decode.enable_radix_cache,
        "host_tier": scenario.prefill.enable_hierarchical_cache,
        "lora": scenario.lora,
        "priority": scenario.priority,
    }
    asked = frozenset([feature for feature, key in on.items() if key])
    # The models of SGLang's releases have one pool, and serve a real hybrid model from that.
    is_pooled_apart = scenario.scheduler == "reference" or model.is_toy
    return asked | pools_of(model) if is_pooled_apart else asked


@lru_cache(maxsize=256)
def pools_of(model: Model) -> frozenset[Feature]:
    whole = footprint_of(model, WHOLE)
    sizes: dict[Feature, int] = {
        "window": whole.window_tokens,
        "state": whole.state_bytes_per_request,
    }
    return frozenset(feature for feature, size in sizes.items() if size)


def key_of(feature: Feature) -> str:
    return ".".join(map(str, KEYS[feature]))


@lru_cache(maxsize=256)
def with_rare_states(life_cycle: LifeCycle, features: frozenset[Feature]) -> LifeCycle:
    added = tuple(state for feature in sorted(features) for state in RARE_STATES[feature])
    return replace(life_cycle, rare_points=life_cycle.rare_points + added) if added else life_cycle


def check_features(scenario: Scenario, features: frozenset[Feature]) -> None:
    for feature in sorted(features):
        if clash := _clash(scenario, feature):
            subject = f"its {feature} " if KEYS[feature] == ("model",) else ""
            raise BadKey(KEYS[feature], f"{subject}does not go with {clash}; drop one of them")
    _check_values(scenario)
    _check_script(scenario)


def idle_keys(scenario: Scenario, features: frozenset[Feature]) -> list[str]:
    """Notes on keys that size something which this deployment lacks."""
    notes = []
    for role in ROLES if not scenario.colocated else ROLES[1:]:
        side = scenario.side(role)
        if "window" not in features and (side.max_window_tokens or side.swa_full_tokens_ratio):
            notes.append(f"{role}: there is no sliding-window pool for its keys to size")
        if "state" not in features and side.max_mamba_cache_size:
            notes.append(f"{role}: there is no state pool for max_mamba_cache_size to size")
    if (
        "host_tier" not in features
        and scenario.prefill.hicache_ratio != _PLAIN_PREFILL.hicache_ratio
    ):
        notes.append("prefill: hicache_ratio applies only with enable_hierarchical_cache")
    return notes


def _clash(scenario: Scenario, feature: Feature) -> str | None:
    if scenario.scheduler != "reference":
        return f"scheduler: {scenario.scheduler}, which lacks it"
    if feature == "decode_cache" and scenario.colocated:
        return "colocated: true, whose one cache is prefill's"
    if feature == "host_tier" and scenario.prefill.disable_radix_cache:
        return "prefill.disable_radix_cache, which leaves it nothing to hold"
    if feature == "window" and scenario.transfer.recomputes:
        return "transfer.kv_load_failure_policy: recompute, as decode's windows hold no chunk"
    return None


def _check_values(scenario: Scenario) -> None:
    if (keys := scenario.speculative) and keys.mean_accepted > keys.num_draft_tokens:
        raise BadKey(
            ("speculative", "accept_length"),
            f"a step cannot yield more than its num_draft_tokens, {keys.num_draft_tokens}",
        )
    if (lora := scenario.lora) and lora.pinned > lora.adapters:
        raise BadKey(("lora", "pinned"), f"there are only {lora.adapters} adapters")
    if lora and lora.pinned >= lora.max_loras_per_batch:
        raise BadKey(
            ("lora", "pinned"),
            f"must leave one of lora.max_loras_per_batch, {lora.max_loras_per_batch}, "
            "for the other adapters and the base model",
        )
    if scenario.priority and not any(scenario.priority.shares):
        raise BadKey(("priority", "shares"), "at least one must be above 0")


def _check_script(scenario: Scenario) -> None:
    adapters = scenario.lora.adapters if scenario.lora else 0
    for index, entry in enumerate(scenario.workload.script or ()):
        where = ("workload", "script", index)
        if entry.adapter > adapters:
            raise BadKey((*where, "adapter"), f"is more than lora.adapters, which is {adapters}")
        if entry.priority and not scenario.priority:
            raise BadKey((*where, "priority"), "needs the scenario's priority block, even if empty")
