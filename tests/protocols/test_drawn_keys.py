"""Any mixture of keys gives a result or a refusal, and `run` never finds what `check` ruled out."""

from random import Random
from typing import get_args

import pytest

from pdsim.core.errors import InputError
from pdsim.scenario.allreduce import Algorithm, InitStep, Inputs
from pdsim.search.exhaustive.check import check_protocol
from pdsim.sim.protocol import run_in_simulator
from tests.protocols.cases import scenario

CHOICES = {
    "ranks": [1, 3],
    "dtype": ["fp16", "fp32"],
    "inputs": get_args(Inputs),
    "blocks": [2, [1, 2]],
    "pdl": [True],
    "pdl_wait": ["after-control-words", "never"],
    "arrival_counter": [False],
    "round_state": ["host"],
    "buffers": [1, 2, 4],
    "clear": ["same-call"],
    "clear_extent": ["current"],
    "fill": ["element", "half", "none"],
    "poll": ["element", "first-word"],
    "compare": ["float", "signbit"],
    "sentinel": ["positive-zero"],
    "sanitize": [False],
    "fast_math": [True],
    "flag_tables": [1],
    "release": [False],
    "fill_stream": [1],
    "allocator": ["dirty", "flags-zeroed"],
    "dirty_word": [2, 0x7FC00000, 0xFFFFFFFF],
    "workspace_packets": [1, 3],
    "validate_size": [False],
    "workspace_per_stream": [True],
    "multicast": [True, "auto"],
    "multicast_support": [False],
    "memory_model": ["sc"],
    "tearing": ["none"],
    "ignore": [["corruption"], ["crash"], ["deadlock"]],
}
CALLS = [1, 1, 2, 3, {"stream": 1}, {"graph": "g"}, {"blocks": 2}, "checkpoint", "restore"]


def outcome(seed):
    random = Random(seed)
    keys = {key: random.choice(values) for key, values in CHOICES.items() if random.random() < 0.15}
    keys["algorithm"] = random.choice(get_args(Algorithm))
    keys["calls"] = random.choices(CALLS, k=random.randint(1, 3))
    if random.random() < 0.3:
        keys["init"] = random.choices(get_args(InitStep), k=random.randint(0, 4))
    given = scenario(**keys, seed=seed, max_states=1500, latency={"tear_ns": 500})
    try:
        checked = check_protocol(given)[0].verdict
    except InputError:
        return "refused"
    assert run_in_simulator(given).verdict == "ok" or checked != "ok", keys
    return checked


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_drawn_keys(seeds):
    assert {"ok", "corruption", "refused"} <= set(map(outcome, seeds))
