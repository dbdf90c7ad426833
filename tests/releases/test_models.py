"""The models of SGLang, and what `confirm` and `differ` decide without SGLang."""

from itertools import islice

import pytest
from msgspec.structs import replace
from pdsim_backends.engines.sglang.profile import MODELLED_RELEASES, obstacles

import pdsim
from pdsim.scenario.resolve import resolve
from pdsim.study.engines.behaviour import differences, record
from pdsim.study.engines.confirm import symptom_difference
from pdsim.study.engines.differential import draw_scenarios
from tests.releases.cases import HAZARDS, LIVE


def verdict_of(name, *overrides):
    return pdsim.run(name, overrides).result.verdict


@pytest.mark.parametrize(("hazard", "verdict"), HAZARDS.items())
def test_a_hazard_needs_its_patch_and_the_model_of_0_5_3_has_it(hazard, verdict):
    name = f"sglang-{hazard}-found"
    assert verdict_of(name) == verdict
    assert verdict_of(name, "patches=[]") == "ok"
    assert verdict_of(name, "patches=[]", "scheduler=sglang-0.5.3") == verdict


@pytest.mark.parametrize(("name", "verdict"), LIVE.items())
def test_the_model_of_0_5_23_has_each_live_bug_and_the_reference_has_none(name, verdict):
    assert verdict_of(name) == verdict
    assert verdict_of(name, "scheduler=reference") == "ok"


@pytest.mark.parametrize("name", [*MODELLED_RELEASES, "sglang-tp2"])
def test_only_what_sglang_can_run_is_drawn(name):
    drawn = list(islice(draw_scenarios(pdsim.load(name)), 4))
    assert any(scenario.faults for scenario in drawn)
    assert not [found for scenario in drawn for found in obstacles(resolve(scenario))]


def test_a_counterexample_that_sglang_cannot_run_is_refused_with_the_key():
    confirmation = pdsim.confirm("sglang-h3-found", ["prefill.pp_size=2"])
    assert (confirmation.status, confirmation.verdict) == ("cannot be expressed", "inconclusive")
    assert confirmation.reason.startswith("prefill.pp_size: ")


def test_a_clean_scenario_has_nothing_to_confirm(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # SGLang itself has this bug
    with pytest.raises(pdsim.InputError, match="nothing to confirm"):
        pdsim.confirm("sglang-h3-found", ["patches=[]"])


def test_a_symptom_is_the_same_only_in_the_same_request():
    leak = pdsim.run("sglang-h5-found").result.finding
    assert not symptom_difference(leak, leak)
    assert "ok, not leak" in symptom_difference(leak, None)
    assert "stall, not leak" in symptom_difference(leak, replace(leak, verdict="stall"))
    assert "hits request 7 on SGLang, not request 0 sample 1" in symptom_difference(
        leak, replace(leak, requests=[7])
    )
    assert "another leak" in symptom_difference(leak, replace(leak, mechanism="another leak"))


def test_two_runs_differ_in_the_aspects_that_were_changed():
    scenario = pdsim.load("sglang-retraction-deadlock")
    stuck = record("sim", scenario)
    assert not differences(stuck, record("sim", scenario))
    roomy = replace(scenario, decode=replace(scenario.decode, max_total_tokens=1000))
    found = differences(stuck, record("sim", roomy))
    assert {"verdict", "outcomes", "tokens", "batches", "retractions", "pools"} <= found.keys()


def test_a_wait_for_a_rejected_request_is_told_from_a_wait_for_a_refused_one():
    name = "sglang-prompt-too-long-for-prefill"
    refused = [
        "prefill.max_total_tokens=1024",
        "faults=[{kind: refuse_leg, request: 0, role: prefill}]",
    ]
    assert pdsim.run(name).result.finding.mechanism.endswith("other half was rejected")
    assert pdsim.run(name, refused).result.finding.mechanism.endswith("other half had gone")
