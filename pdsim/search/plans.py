"""Hypothesis draws a plan: a few tiny requests, pools that barely hold them, and fault kinds.

Nothing is drawn during a run, where Hypothesis would discard a livelock as an overrun.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pdsim.core.pages import pages_for
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Scenario, Timeouts, Timing
from pdsim.scenario.workload_schema import Scripted, WorkloadKeys
from pdsim.search.keys import checked_ranges, with_keys

T = TypeVar("T")

# Slow enough for a wall clock to keep the order of events, so that cases replay on real processes.
TIMING = Timing(prefill_ms=60, decode_ms=20)
TIMEOUTS = Timeouts(bootstrap_s=2, waiting_s=2, heartbeat_interval_s=0.5, http_s=0.2)

# The first of each is the plainest. Repeats are weights.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "page_size": (1, 1, 1, 2, 4),
    "decode.num_reserved_decode_tokens": (0, 0, 1, 2, 2, 4, 4, 8, 16),
    "decode.clip_max_new_tokens": (4096, 4096, 1, 3),
    "decode.max_running_requests": (None, None, None, 1, 2),
    "prefill.max_running_requests": (None, None, None, 1, 2),
    "prefill.max_prefill_tokens": (16384, 16384, 16384, 8),
    "link.socket_buffer_messages": (1000, 1000, 1000, 1, 1, 2),
    "timing.prefill_ms": (60, 60, 10, 10, 150),
    "timing.decode_ms": (20, 20, 90),
    "timeouts.bootstrap_s": (2, 2, 2, 0.15, 0.5),
    "timeouts.waiting_s": (2, 2, 2, 0.25, 1),
}
_MOST_OVERRUN_TOKENS = 16
_ROOMY_TOKENS = 1024
_FIRST_BATCH, _BATCH = 10, 100


@dataclass(frozen=True)
class _Traffic:
    """Requests drawn one by one seldom add up to any pressure, so a plan draws a shape for all."""

    counts: tuple[int, ...]
    arrivals_s: tuple[float, ...]
    input_tokens: range
    output_tokens: range
    outgrows_admission: bool = False  # all are admitted at once, and then overrun their reserve
    chunk_pages: tuple[int, ...] = (8192, 8192, 2, 3, 5, 8)


_MIXED = _Traffic(
    (1, 2, 2, 2, 3, 3, 4), (0, 0, 0, 0.01, 0.05, 0.07, 0.11, 0.2, 0.4), range(1, 15), range(1, 10)
)
_BURST = _Traffic((2, 3, 3, 4), (0,), range(1, 15), range(1, 6))  # fills queues
_GROWING = _Traffic((2, 3, 3, 4), (0,), range(1, 4), range(2, 8), outgrows_admission=True)
# Requests of different ages wait together behind a prompt's chunks.
_STAGGERED = _Traffic(
    (3, 3, 4), (0, 0.005, 0.015, 0.025, 0.07), range(2, 13), range(1, 3), chunk_pages=(1, 2, 3)
)
_TRAFFIC = (_MIXED, _MIXED, _MIXED, _BURST, _GROWING, _GROWING, _STAGGERED)


@dataclass(frozen=True)
class Plan:
    scenario: Scenario  # without faults
    fault_kinds: tuple[str, ...]  # those that are switched on
    seed: int  # for the faults, which are aimed at what a run of the scenario was seen to do


def draw_plans(base: Scenario, kinds: tuple[str, ...], seed_number: int) -> Iterator[Plan]:
    """Without end, and the same for the same seed."""
    strategy = _plans(plain(base), base.fuzz, checked_ranges(base), kinds)
    for batch in count():
        plans: list[Plan] = []

        @seed(f"{seed_number}/{batch}")
        @settings(
            max_examples=_BATCH if batch else _FIRST_BATCH,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def collect(plan: Plan) -> None:
            plans.append(plan)  # noqa: B023  (it is called before the next batch)

        collect()
        yield from plans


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
    return with_keys(scenario, PLAINEST)


def with_a_toy(base: Scenario) -> Scenario:
    """Only a toy model has tokens to get wrong, so half of the plans use one."""
    model, ranges = load_model(base), base.fuzz.ranges or {}
    if model.is_toy or "model" in ranges or base.fuzz.profile:
        return base
    models = ("toy-mla" if model.is_mla else "toy", base.model)
    return with_keys(base, {"fuzz.ranges": ranges | {"model": models}})


PLAINEST = {key: choices[0] for key, choices in _CHOICES.items()} | {
    "context_length": None,
    "prefill.chunked_prefill_size": 8192,
    "prefill.max_total_tokens": _ROOMY_TOKENS,
    "decode.max_total_tokens": _ROOMY_TOKENS,
}


class _Digits:
    """Small choices, read off bytes that Hypothesis drew in one go. Zero gives the first option.

    Hypothesis takes as long over each separate draw as the simulator does over several events.
    """

    def __init__(self, drawn: bytes) -> None:
        self._number = int.from_bytes(drawn, "little")

    def below(self, limit: int) -> int:
        self._number, digit = divmod(self._number, limit)
        return digit

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def one_in(self, odds: int) -> bool:
        return self.below(odds) == odds - 1


def _plans(
    scenario: Scenario, keys: FuzzKeys, ranges: dict[str, list[Any]], kinds: tuple[str, ...]
) -> st.SearchStrategy[Plan]:
    def build(digits: _Digits) -> Plan:
        values = {key: digits.pick(choices) for key, choices in (_CHOICES | ranges).items()}
        traffic = digits.pick(_TRAFFIC)
        script = _script(digits, traffic, keys, values["decode.num_reserved_decode_tokens"])
        values = _sizes(digits, traffic, script, values) | {"workload.script": script}
        planned = with_keys(scenario, values)
        # Swarm testing: with few kinds at a time, each gets to combine with itself and the rest.
        odds = digits.pick((1, 2, 4))
        enabled = tuple(kind for kind in kinds if digits.one_in(odds)) or kinds
        return Plan(planned, enabled, digits.below(1 << 48))

    # One draw: given several, Hypothesis spends half of its examples on zeroing or repeating them.
    size = 32 + 2 * len(ranges) + 4 * keys.max_requests
    return st.binary(min_size=size, max_size=size).map(_Digits).map(build)


def _script(
    digits: _Digits, traffic: _Traffic, keys: FuzzKeys, reserved_tokens: int
) -> tuple[Scripted, ...]:
    count = keys.max_requests if digits.one_in(12) else digits.pick(traffic.counts)
    overrun_tokens = min(2 * reserved_tokens, _MOST_OVERRUN_TOKENS) * traffic.outgrows_admission
    return tuple(
        _request(digits, traffic, keys, overrun_tokens)
        for _ in range(min(count, keys.max_requests))
    )


def _request(digits: _Digits, traffic: _Traffic, keys: FuzzKeys, overrun_tokens: int) -> Scripted:
    input_tokens = digits.pick(traffic.input_tokens)
    output_tokens = digits.pick(traffic.output_tokens) + overrun_tokens
    return Scripted(
        at_s=digits.pick(traffic.arrivals_s),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        max_new_tokens=digits.pick((None,) * 5 + (output_tokens + 4, 1 + output_tokens // 2)),
        prefix_tokens=digits.pick((0, 0, 0, input_tokens // 2, input_tokens)),
        samples=keys.max_samples if digits.one_in(12) else 1,
        reject_first_token=digits.one_in(24) and keys.reject_first_token,
    )


def _sizes(
    digits: _Digits, traffic: _Traffic, script: tuple[Scripted, ...], values: dict[str, Any]
) -> dict[str, Any]:
    page_size: int = values["page_size"]
    reserved: int = values["decode.num_reserved_decode_tokens"]

    def whole_pages(tokens: int) -> int:
        return max(1, pages_for(tokens, page_size)) * page_size

    def pool(needs: list[int], roomy_odds: int) -> int:
        """Mostly between what the largest request needs and what all need together."""
        if digits.below(roomy_odds) == 0:
            return whole_pages(max(_ROOMY_TOKENS, sum(needs)))
        spare = digits.below(1 + sum(needs) - max(needs)) >> digits.below(3)
        if digits.one_in(6):
            return whole_pages(max(needs) - 1 - digits.below(4))
        return whole_pages(max(needs) + spare)

    prompts = [each.input_tokens for each in script]
    growths = [max(each.max_new_tokens or each.output_tokens, reserved) for each in script]
    totals = list(map(int.__add__, prompts, growths))
    decode_tokens = pool(totals, 5)
    if traffic.outgrows_admission:
        admitted_tokens = sum(prompts) + reserved * len(script)
        decode_tokens = whole_pages(max(*totals, admitted_tokens) + digits.below(2))
    drawn = {
        "prefill.chunked_prefill_size": page_size * digits.pick(traffic.chunk_pages),
        "prefill.max_total_tokens": pool([tokens + 2 for tokens in prompts], 2),
        "decode.max_total_tokens": decode_tokens,
        "context_length": 16 if digits.one_in(30) else None,
    }
    return drawn | values
