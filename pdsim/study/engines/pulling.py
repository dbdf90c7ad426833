"""Pull mode beside vLLM, which it follows in what is served and read, but not in how it batches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from pdsim.backends.engines import profile_of
from pdsim.core import events
from pdsim.core.errors import InputError
from pdsim.core.pages import flatten
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import Scripted
from pdsim.search import profiles
from pdsim.search.keys import get_key, with_keys
from pdsim.search.plans import draw_plans
from pdsim.study.engines.behaviour import Recording, behaviour, first_difference

ENGINE = "vllm"
ASPECTS = ("verdict", "outcomes", "tokens", "reads")

# What vLLM lacks is switched off, and no timer is short enough to run out.
_RANGES: dict[str, tuple[Any, ...]] = {
    "model": ("toy", "toy-gqa"),
    "page_size": (4, 4, 2, 1, 16),
    "prefill.tp_size": (1, 1, 2),
    "decode.tp_size": (1, 1, 2),
    "prefill.disable_overlap_schedule": (False, False, True),
    "decode.disable_overlap_schedule": (False, False, True),
    "prefill.disable_radix_cache": (False, False, True),
    "decode.num_reserved_decode_tokens": (0,),
    "link.socket_buffer_messages": (1000,),
    "timeouts.waiting_s": (300,),
    "transfer.lease_s": (30,),
}
_MOST_INVALID_PLANS = 2000


def draw_scenarios(base: Scenario) -> Iterator[Scenario]:
    """The plans of a search, before it adds any fault."""
    has_cache = bool(get_key(base, "decode.enable_radix_cache"))
    keys = {
        "fuzz.ranges": _RANGES | (base.fuzz.ranges or {}),
        "fuzz.reject_first_token": False,
        "decode.engine_args.enable_prefix_caching": has_cache,
    }
    invalid = 0
    for plan in draw_plans(with_keys(base, keys), (), base.seed):
        try:
            profiles.screen(plan.scenario, profile_of(ENGINE))
        except InputError:
            if (invalid := invalid + 1) > _MOST_INVALID_PLANS:
                raise
        else:
            invalid = 0
            yield _after_a_handshake(plan.scenario)


def _after_a_handshake(scenario: Scenario) -> Scenario:
    """vLLM strands prefill's pages if decode rejects its very first request, and a finding ends a
    run. So a request of one token goes first.
    """
    script = (
        replace(each, at_s=round(each.at_s + 1, 6)) for each in scenario.workload.script or ()
    )
    return with_keys(scenario, {"workload.script": (Scripted(0, 1, 1), *script)})


def differences(model: Recording, release: Recording) -> dict[str, str]:
    ours, theirs = (behaviour(each) | {"reads": pages_read(each)} for each in (model, release))
    found = {aspect: first_difference(ours[aspect], theirs[aspect]) for aspect in ASPECTS}
    return {aspect: difference for aspect, difference in found.items() if difference}


def pages_read(recording: Recording) -> dict[int, int]:
    """By rid. Each rank reads its own heads of the same pages."""
    pages: dict[int, set[int]] = defaultdict(set)
    for _, _, event in recording.log:
        if isinstance(event, events.WriteStarted) and event.part == "kv":
            pages[event.rid].update(flatten(event.runs))
    return {rid: len(each) for rid, each in pages.items() if each}
