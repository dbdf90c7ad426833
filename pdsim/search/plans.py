"""A plan: a few requests, pools that barely hold them, speeds, timers, and some kinds of fault.

Nothing is drawn during a run, where Hypothesis would discard a livelock as an overrun.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import Any

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.pages import round_up
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Link, Scenario, Timeouts, Timing
from pdsim.scenario.workload_schema import Scripted, WorkloadKeys
from pdsim.search import traffic
from pdsim.search.draws import Draws
from pdsim.search.feature_plans import POOL_KEYS, toy_like, with_drawn_features
from pdsim.search.keys import checked_ranges, get_key, with_keys
from pdsim.search.traffic import Shape, Units
from pdsim.workloads import open_workload

# Slow enough for a wall clock to keep the order of events, so that cases replay on real processes.
TIMING = Timing(prefill_ms=60, decode_ms=20)
TIMEOUTS = Timeouts(
    bootstrap_s=2, waiting_s=2, heartbeat_interval_s=0.5, late_write_s=0.5, http_s=0.2
)

# The first of each is the plainest. Repeats are weights.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "page_size": (1, 1, 1, 1, 1, 2, 4, 4, 16),
    "link.socket_buffer_messages": (1000, 1000, 1000, 1, 1, 2),
    "timing.prefill_ms": (60, 60, 10, 10, 150),
    "timing.decode_ms": (20, 20, 90),
    "timeouts.bootstrap_s": (2, 2, 2, 0.15, 0.5),
    "timeouts.waiting_s": (2, 2, 2, 0.25, 1),
}
_PULL_CHOICES: dict[str, tuple[Any, ...]] = {
    "transfer.lease_s": (2, 2, 1, 0.3),
    "transfer.kv_load_failure_policy": ("fail", "fail", "recompute"),
}
_TIMES = tuple(key for key in _CHOICES if key.startswith("tim"))
_ROOMY_TOKENS = 1024
_OWN_SIZES_EVERY = 16  # plans
_OWN_REQUESTS_READ = 32
_OWN_KEYS = (
    "page_size",
    "prefill.chunked_prefill_size",
    "prefill.max_prefill_tokens",
    "decode.num_reserved_decode_tokens",
    "decode.clip_max_new_tokens",
)
PLAINEST = {key: choices[0] for key, choices in _CHOICES.items()} | {
    "context_length": None,
    "link.bandwidth_gb_per_s": Link().bandwidth_gb_per_s,
    "prefill.chunked_prefill_size": 8192,
    "prefill.max_prefill_tokens": 16384,
    "prefill.max_running_requests": None,
    "prefill.max_total_tokens": _ROOMY_TOKENS,
    "decode.clip_max_new_tokens": 4096,
    "decode.max_running_requests": None,
    "decode.max_total_tokens": _ROOMY_TOKENS,
    "decode.num_reserved_decode_tokens": 0,
    **dict.fromkeys(POOL_KEYS),
}


@dataclass(frozen=True)
class Plan:
    scenario: Scenario  # without faults
    fault_kinds: tuple[str, ...]  # those that are switched on
    seed: int  # for the faults, which are aimed at what a run of the scenario was seen to do


def draw_plans(base: Scenario, kinds: tuple[str, ...], seed: int) -> Iterator[Plan]:
    """Without end, and the same for the same seed."""
    planner, draws = Planner(base, kinds), Draws(Random(f"{seed}/plans").randrange)
    for number in count():
        yield planner.draw(draws, has_own_sizes=number % _OWN_SIZES_EVERY == 1)


def plain(base: Scenario) -> Scenario:
    """The user's topology and scheduler, with every drawn key at its plainest."""
    scenario = replace(
        base,
        timing=TIMING,
        timeouts=TIMEOUTS,
        workload=WorkloadKeys(script=()),
        faults=(),
        fuzz=FuzzKeys(),
        description="",
        shared_card=False,
    )
    return with_keys(scenario, plainest(base))


def plainest(base: Scenario) -> dict[str, Any]:
    return PLAINEST | {key: choices[0] for key, choices in _choices_of_mode(base).items()}


def _choices_of_mode(base: Scenario) -> dict[str, tuple[Any, ...]]:
    modes = (base.fuzz.ranges or {}).get("transfer.mode", [base.transfer.mode])
    return _PULL_CHOICES if "pull" in modes else {}


def with_a_toy(base: Scenario) -> Scenario:
    """Only a toy model has tokens to get wrong, so half of the plans use one."""
    model, ranges = load_model(base), base.fuzz.ranges or {}
    if model.is_toy or "model" in ranges or base.fuzz.profile:
        return base
    models = (toy_like(model), base.model)
    return with_keys(base, {"fuzz.ranges": ranges | {"model": models}})


class Planner:
    def __init__(self, base: Scenario, kinds: tuple[str, ...]) -> None:
        self._base, self._plain, self._kinds = base, plain(base), kinds
        self._ranges = checked_ranges(base)
        own_pages = (base.page_size,) * 9 * (base.page_size > 1)
        choices = _CHOICES | {"page_size": _CHOICES["page_size"] + own_pages}
        self._choices = choices | _choices_of_mode(base) | self._ranges
        arrivals = islice(open_workload(base).arrivals(), _OWN_REQUESTS_READ)
        self._own = [Scripted(0, a.request.input_tokens, a.request.output_tokens) for a in arrivals]

    def draw(self, draws: Draws, has_own_sizes: bool) -> Plan:
        """A value of `fuzz.ranges` wins over any other, and the sizes are drawn to suit it."""
        values = {key: draws.pick(choices) for key, choices in self._choices.items()}
        if has_own_sizes and self._own:
            shape, values = traffic.MIXED, values | self._own_values()
            script = traffic.draw_own_script(draws, self._own, self._base.fuzz)
        else:
            shape = draws.pick(traffic.SHAPES)
            if shape.outgrows_admission and not draws.one_in(4):  # or a timer ends it
                values |= {key: PLAINEST[key] for key in _TIMES if key not in self._ranges}
            units = Units.draw(draws, values["page_size"], shape)
            values = _limits(draws, shape, units) | values
            reserved = values["decode.num_reserved_decode_tokens"]
            script = traffic.draw_script(draws, shape, units, self._base.fuzz, reserved)
            if "timing.decode_ms" not in self._ranges:  # a unit of output takes as long as ever
                values["timing.decode_ms"] = max(
                    1, values["timing.decode_ms"] // units.output_tokens
                )
        values = _pools(draws, shape, script, values) | values | {"workload.script": script}
        scenario = with_keys(self._plain, values)
        scenario = with_drawn_features(
            draws, scenario, self._ranges, has_own_sizes, self._base.fuzz.max_requests
        )
        if draws.one_in(6) and "link.bandwidth_gb_per_s" not in values:
            scenario = _with_a_slow_link(draws, scenario)
        # Swarm testing: with few kinds at a time, each gets to combine with itself and the rest.
        odds = draws.pick((1, 2, 4))
        enabled = tuple(kind for kind in self._kinds if draws.one_in(odds)) or self._kinds
        return Plan(scenario, enabled, draws.below(1 << 48))

    def _own_values(self) -> dict[str, Any]:
        return {key: get_key(self._base, key) for key in _OWN_KEYS if key not in self._ranges}


def _limits(draws: Draws, shape: Shape, units: Units) -> dict[str, Any]:
    unit = units.output_tokens
    return {
        "prefill.chunked_prefill_size": min(8192, units.page_size * draws.pick(shape.chunk_pages)),
        "prefill.max_prefill_tokens": draws.pick((16384, 16384, 16384, 8 * units.input_tokens)),
        "prefill.max_running_requests": draws.pick(shape.max_running),
        "decode.max_running_requests": draws.pick(shape.max_running),
        "decode.num_reserved_decode_tokens": unit * draws.pick(shape.reserve_units),
        "decode.clip_max_new_tokens": draws.pick((4096, 4096, unit, 3 * unit)),
    }


def _pools(
    draws: Draws, shape: Shape, script: tuple[Scripted, ...], values: dict[str, Any]
) -> dict[str, Any]:
    page_size: int = values["page_size"]
    reserved: int = values["decode.num_reserved_decode_tokens"]
    prompts = [each.input_tokens for each in script]

    def pool(needs: list[int], roomy_odds: int) -> int:
        """Mostly between what the largest request needs and what all need together."""
        needs = [round_up(need, page_size) for need in needs]
        if draws.below(roomy_odds) == 0:
            return max(_ROOMY_TOKENS, sum(needs))
        if draws.one_in(5):  # too small: by a page or so, or for all but the prompt itself
            by_pages = max(needs) - page_size * draws.between(1, 4)
            return draws.pick((by_pages, draws.between(max(prompts), max(needs) - page_size)))
        return max(needs) + (draws.below(1 + sum(needs) - max(needs)) >> draws.below(3))

    outputs = [each.max_new_tokens or each.output_tokens for each in script]
    totals = [
        prompt + max(tokens, reserved) for prompt, tokens in zip(prompts, outputs, strict=True)
    ]
    decode_tokens = pool(totals, 5)
    if shape.outgrows_admission:
        # The last to come must fit beside the pages that the others have, and their reserves.
        held = [round_up(prompt, page_size) for prompt in prompts]
        admitted = max(sum(held), sum(held[:-1]) + prompts[-1] + reserved * len(script))
        decode_tokens = max(*totals, admitted) + page_size * draws.one_in(3)
    longest = max(map(int.__add__, prompts, outputs))
    return {
        "prefill.max_total_tokens": round_up(max(1, pool([n + 2 for n in prompts], 2)), page_size),
        "decode.max_total_tokens": round_up(max(1, decode_tokens), page_size),
        "context_length": max(2, longest + draws.pick((0, -1, 1))) if draws.one_in(20) else None,
    }


def _with_a_slow_link(draws: Draws, scenario: Scenario) -> Scenario:
    """A chunk takes about as long to send as to compute, or longer, so that writes pile up."""
    try:
        model = load_model(scenario)
    except InputError:
        return scenario
    longest = max(each.input_tokens for each in scenario.workload.script or ())
    chunk = scenario.prefill.chunked_prefill_size
    tokens = round_up(min(longest, chunk) if chunk > 0 else longest, scenario.page_size)
    heads = max(1, model.kv_heads // scenario.prefill.tp_size)
    size_bytes = tokens * model.layers * heads * model.kv_head_bytes
    takes_ms = (scenario.timing or TIMING).prefill_ms * draws.pick((0.5, 1.5, 4))
    gb_per_s = float(f"{max(1e-6, size_bytes / takes_ms / 1e6):.2g}")
    return with_keys(scenario, {"link.bandwidth_gb_per_s": gb_per_s})
