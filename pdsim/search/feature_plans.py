"""What a plan draws for the features that are on. With none on, it draws nothing."""

from collections.abc import Container
from typing import Any

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES
from pdsim.core.pages import round_up
from pdsim.scenario.feature_keys import Speculative
from pdsim.scenario.features import Feature, features_of, pools_of
from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.draws import Draws
from pdsim.search.keys import with_keys

Script = tuple[Scripted, ...]

# The search sizes these pools, as it does that of KV.
POOL_KEYS = tuple(
    f"{role}.{key}"
    for role in ROLES
    for key in ("max_window_tokens", "swa_full_tokens_ratio", "max_mamba_cache_size")
)
_REUSING: frozenset[Feature] = frozenset({"window", "state", "decode_cache", "host_tier", "lora"})
_TOYS = {(): "toy", ("window",): "toy-swa", ("state",): "toy-hybrid"}


def toy_like(model: Model) -> str:
    """The toy that has the same kinds of memory."""
    pools = tuple(pools_of(model))
    return "toy-mla" if model.is_mla and not pools else _TOYS.get(pools, "toy-swa-hybrid")


def with_drawn_features(
    draws: Draws, plan: Scenario, pinned: Container[str], keeps_script: bool, most_requests: int
) -> Scenario:
    try:
        model = load_model(plan)
    except InputError:
        return plan
    features = features_of(plan, model)
    if not features:
        return plan
    script, values = plan.workload.script or (), dict[str, Any]()
    if features & _REUSING and not keeps_script and not draws.one_in(2):
        script = _with_reuse(draws, script, plan)[:most_requests]
        values |= _pools_for_reuse(draws, script, plan)
    if plan.speculative:
        values |= _speculation(draws, plan.speculative, plan, values)
    if plan.lora:
        slots = draws.pick((1, 2, 2, 3, plan.lora.max_loras_per_batch))
        pinned_adapters = min(
            draws.pick((0, 0, 1, plan.lora.pinned)), slots - 1, plan.lora.adapters
        )
        values |= {"lora.max_loras_per_batch": slots, "lora.pinned": pinned_adapters}
        adapters = 1 + min(plan.lora.adapters, draws.pick((1, 3, 4)))
        script = tuple(replace(each, adapter=draws.below(adapters)) for each in script)
    if plan.priority:
        step = 1 + plan.priority.preemption_threshold
        script = tuple(replace(each, priority=step * draws.below(3)) for each in script)
    if "host_tier" in features:
        values["prefill.hicache_ratio"] = draws.pick((2, 2, 4, 1, 0.5))
    for role in ROLES:
        if "window" in features and not draws.one_in(3):
            values[f"{role}.max_window_tokens"] = _window_pool(draws, script, plan, model)
        if "state" in features:
            values[f"{role}.max_mamba_cache_size"] = draws.pick((None, 1, 2, 2, 3, 4))
    values = {key: value for key, value in values.items() if key not in pinned}
    return with_keys(plan, values | {"workload.script": script})


def _speculation(
    draws: Draws, own: Speculative, plan: Scenario, values: dict[str, Any]
) -> dict[str, Any]:
    drafts = draws.pick((own.num_draft_tokens, 2, 3, 4))
    pool = values.get("decode.max_total_tokens") or plan.decode.max_total_tokens or 0
    room = round_up(drafts - 1, plan.page_size) * (not draws.one_in(4))
    return {
        "speculative.num_draft_tokens": drafts,
        "speculative.accept_length": draws.pick((None, None, 1, drafts)),
        "decode.max_total_tokens": pool + room,
    }


def _with_reuse(draws: Draws, script: Script, plan: Scenario) -> Script:
    """Prompts that come back after others have been by, which puts a cache to the test."""
    pass_s = (plan.timing.prefill_ms if plan.timing else 0) / 1000
    lengths = [draws.pick(script).input_tokens for _ in range(3)]
    reusing, at_s = [], 0.0
    for index in range(draws.pick((3, 4, 4, 5))):
        prefix = index % 2 if index < 3 and not draws.one_in(4) else draws.below(3)
        shared = lengths[prefix]
        own = draws.pick((0, 1, 1, plan.page_size, 2 * plan.page_size + 1))
        like = draws.pick(script)
        keys = {"input_tokens": shared + own, "prefix": prefix, "prefix_tokens": shared}
        reusing.append(replace(like, at_s=round(at_s, 3), **keys))
        at_s += pass_s * draws.pick((0, 0.5, 1.2, 3, 3, 6))
    return tuple(reusing)


def _pools_for_reuse(draws: Draws, script: Script, plan: Scenario) -> dict[str, Any]:
    size, reserved = plan.page_size, plan.decode.num_reserved_decode_tokens
    prompt = round_up(max(each.input_tokens for each in script) + 2, size)
    outputs = [max(reserved, each.max_new_tokens or each.output_tokens) for each in script]
    return {
        "prefill.max_total_tokens": prompt * draws.pick((1, 1, 1, 2, 8)),
        "decode.max_total_tokens": round_up(prompt + max(outputs), size) * draws.pick((1, 2, 8)),
        "context_length": None,
    }


def _window_pool(draws: Draws, script: Script, plan: Scenario, model: Model) -> int:
    """From what one window needs, to what a few whole sequences do."""
    longest = max(each.input_tokens + each.output_tokens for each in script)
    window = min(longest, footprint_of(model, WHOLE).window_tokens) + plan.page_size + 3
    return round_up(draws.pick((window, longest)), plan.page_size) * draws.pick((1, 1, 2, 3))
