"""Findings carried from the simulator to SGLang, and searches on SGLang itself."""

import pytest
from pdsim_backends.engines.sglang.life_cycle import ABORT_POINT

import pdsim
from tests.interop.releases import PYTHONS, each_modelled_release, needs_new, needs_old
from tests.releases.cases import HAZARDS, LIVE

pytestmark = pytest.mark.interop


def assert_confirmed(confirmation, verdict):
    assert confirmation.status == "confirmed", confirmation.reason
    assert confirmation.verdict == verdict
    assert confirmation.control_result.verdict == "ok"
    assert confirmation.control_result.completed > 0


@pytest.mark.parametrize(("hazard", "verdict"), HAZARDS.items())
@needs_old
def test_the_stored_counterexamples_are_confirmed(hazard, verdict):
    assert_confirmed(pdsim.confirm(f"sglang-{hazard}-found"), verdict)


@pytest.mark.parametrize("hazard", ["h4", "h6"])
@needs_new
def test_a_hazard_that_was_repaired_is_not_reproduced(hazard):
    python = str(PYTHONS["sglang-0.5.23"])
    confirmation = pdsim.confirm(f"sglang-{hazard}-found", sglang_python=python)
    assert confirmation.status == "not reproduced"
    assert confirmation.control_result.verdict == "ok"


@pytest.mark.parametrize(("name", "verdict"), LIVE.items())
@needs_new
def test_the_bugs_that_are_live_in_0_5_23(name, verdict):
    assert_confirmed(pdsim.confirm(name), verdict)


@each_modelled_release
def test_the_model_agrees_on_a_few_drawn_scenarios(scheduler, tmp_path):
    result = pdsim.differ(scheduler, examples=6, out=tmp_path)
    assert result.agree_on_verdict_and_outcomes == 6, result.differences


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        # Every client has its answer while decode is still looking up routes.
        (
            {},
            {
                "kind": "crash",
                "role": "prefill",
                "when": {"point": "router.submitted", "request": 3},
            },
        ),
        # A flush, with a request in flight that holds a node of the cache.
        (
            {"link": {"latency_us": 2000}},
            {"kind": "flush_cache", "role": "prefill", "when": {"point": "prefill.inflight"}},
        ),
    ],
)
@needs_old
def test_the_model_crashes_where_0_5_3_does(keys, fault):
    script = [{"input_tokens": 2, "output_tokens": 3}] * 4
    scenario = {"model": "toy", "scheduler": "sglang-0.5.3", "timing": {}, **keys}
    scenario |= {"workload": {"script": script}, "faults": [fault]}
    verdicts = [pdsim.run(scenario, backend=name).result.verdict for name in ("sim", "sglang")]
    assert verdicts == ["crash", "crash"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@each_modelled_release
@pytest.mark.parametrize("is_tp2", [False, True])
def test_the_model_agrees_on_95_of_100_drawn_scenarios(scheduler, is_tp2, tmp_path):
    name, overrides = ("sglang-tp2", [f"scheduler={scheduler}"]) if is_tp2 else (scheduler, [])
    result = pdsim.differ(name, overrides, examples=100, seed=100, out=tmp_path)
    assert result.disturbed >= 50
    assert result.agree_on_verdict_and_outcomes >= 95, result.differences


@pytest.mark.slow
@needs_new
def test_differential_testing_sees_a_model_that_is_wrong(tmp_path):
    """The model of one release, against the other release."""
    python = str(PYTHONS["sglang-0.5.23"])
    result = pdsim.differ("sglang-0.5.3", examples=12, sglang_python=python, out=tmp_path)
    assert result.verdict == "mismatch"
    assert pdsim.load(result.differences[0].scenario).scheduler == "sglang-0.5.3"


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_old
def test_fuzzing_sglang_itself_sweeps_aborts_and_saves_a_case(tmp_path):
    scenario = {"model": "toy", "fuzz": {"fault_kinds": ["abort"]}}
    found = pdsim.fuzz(scenario, backend="sglang", examples=40, out=tmp_path)
    assert found.finding is not None
    assert any(state.startswith(ABORT_POINT) for state in found.reached)
    assert pdsim.run(found.counterexample, backend="sglang").result.verdict == found.verdict
