"""The shared card, the host's share of a launch, and the calibrated range."""

import math

import pytest
import yaml

import pdsim
from pdsim.core.errors import InputError
from pdsim.core.queues import STAGES
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve

TIMED = {"model": "toy", "timing": {"prefill_ms": 100, "decode_ms": 10}}
PEAKS = {
    "name": "test",
    "origin": "measured",
    "memory_gb": 80,
    "memory_gb_per_s": 3000,
    "bf16_tflops": 900,
    "all_reduce": [{"ranks": 2, "latency_us": 10, "gb_per_s": 200}],
}


def script(*requests):
    keys = ("at_s", "input_tokens", "output_tokens")
    return {"workload": {"script": [dict(zip(keys, each, strict=True)) for each in requests]}}


def times_ms(scenario, **options):
    run = pdsim.run(scenario, **options)
    assert run.result.verdict == "ok"
    return [(each.first_token_ns / 1e6, each.last_token_ns / 1e6) for each in run.requests]


def profile(folder, **keys):
    path = folder / f"{len(list(folder.iterdir()))}.yaml"
    path.write_text(yaml.safe_dump(PEAKS | keys))
    return {"hardware": str(path)}


def test_a_prefill_waits_for_the_running_step_and_holds_up_the_next():
    scenario = TIMED | script((0, 8, 21), (0.155, 8, 1))
    apart, shared = times_ms(scenario), times_ms(scenario | {"shared_card": True})
    assert apart[0] == pytest.approx((100, 300), abs=0.2)
    assert shared[0] == pytest.approx((100, 400), abs=0.2)
    # Decode admits it at 160 as a step begins. Prefill runs from 170, and one more step follows.
    assert shared[1][0] == pytest.approx(280, abs=0.2)


def test_two_prefill_replicas_take_turns():
    scenario = TIMED | script((0, 8, 1), (0, 8, 1)) | {"prefill": {"replicas": 2}}
    firsts = sorted(first for first, _ in times_ms(scenario | {"shared_card": True}))
    assert firsts == pytest.approx([100, 200], abs=0.2)


def test_retraction_on_a_shared_card_keeps_the_tokens():
    scenario = TIMED | script(*[(0, 20, 40)] * 4)
    scenario["decode"] = {"max_total_tokens": 128, "num_reserved_decode_tokens": 0}
    apart, shared = (pdsim.run(scenario | {"shared_card": x}).result for x in (False, True))
    assert shared.retractions > 0
    assert (shared.verdict, shared.tokens_digest) == ("ok", apart.tokens_digest)


def test_each_turn_costs_its_handover(tmp_path):
    scenario = script((0, 8, 11)) | {"shared_card": True}
    [(first, last)] = times_ms(scenario | profile(tmp_path))
    slower = times_ms(scenario | profile(tmp_path, overhead={"turn_us": 1000}))
    assert slower[0] == pytest.approx((first + 1, last + 11), abs=0.3)


@pytest.mark.parametrize(("overlap", "exposed"), [(True, 2), (False, 41)])
def test_overlap_hides_every_launch_but_the_first(tmp_path, overlap, exposed):
    scenario = script((0, 8, 41)) | {"decode": {"disable_overlap_schedule": not overlap}}
    [(_, last)] = times_ms(scenario | profile(tmp_path))
    scenario |= profile(tmp_path, overhead={"launch_us": 1000})
    assert times_ms(scenario)[0][1] == pytest.approx(last + exposed, abs=0.3)
    assert times_ms(scenario) == times_ms(scenario, literal=True)


def test_ranks_on_one_card_share_its_memory():
    alone, shared = (resolve(load_scenario({"shared_card": x})) for x in (False, True))
    assert shared.capacities["decode"].pages < alone.capacities["decode"].pages / 2
    with pytest.raises(InputError, match="do not fit on one card"):
        load_scenario({"shared_card": True, "prefill": {"replicas": 4}})


def test_a_measured_transport_takes_the_place_of_the_link(tmp_path):
    fit = {"latency_us": 10, "write_us": 7000, "piece_us": 0, "bandwidth_gb_per_s": 50}
    scenario = script((0, 8, 1)) | profile(tmp_path, transports={"nccl": fit})
    slower = times_ms(scenario, transport="nccl")[0][0]
    assert slower == pytest.approx(times_ms(scenario)[0][0] + 7, abs=0.3)
    with pytest.raises(InputError, match="no timings of gloo"):
        pdsim.run(scenario, transport="gloo")


def test_a_write_waits_for_a_busy_card_and_lengthens_the_pass_that_has_it():
    scenario = TIMED | script((0, 8, 21), (0.155, 8, 1)) | {"shared_card": True}
    # The first write finds the card idle. The second meets the step that would end at 280.
    times = times_ms(scenario | {"link": {"card_wait_us": 2000, "card_us": 3000}})
    assert [*times[0], times[1][0]] == pytest.approx([100, 403, 283], abs=0.2)


@pytest.mark.parametrize("shared_card", [False, True])
def test_prefill_slows_under_sustained_load_and_recovers_after_a_rest(tmp_path, shared_card):
    def forward_ms(**keys):
        scenario = script(*[(0, 4096, 1)] * 8, (10, 4096, 1)) | profile(tmp_path, **keys)
        scenario |= {"shared_card": shared_card, "prefill": {"chunked_prefill_size": 4096}}
        scenario["prefill"]["disable_overlap_schedule"] = True
        ends = [each.stage_ends_ns for each in pdsim.run(scenario).requests]
        stage = STAGES.index("prefill_forward")
        return [(each[stage] - each[stage - 1]) / 1e6 for each in ends]

    rested = forward_ms()[0]
    first, *_, last_of_burst, later = forward_ms(throttle={"slowdown": 0.2, "window_ms": rested})
    # From rest, load rises as 1 - exp(-t / window), whose mean over one window is 1 / e.
    assert first == later == pytest.approx(rested * (1 + 0.2 / math.e), rel=0.002)
    assert last_of_burst == pytest.approx(rested * 1.2, rel=0.03)
