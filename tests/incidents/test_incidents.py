"""Each serving incident shows its own bug, and only when something provokes it."""

import json
import subprocess
import sys

import pytest

import pdsim
from pdsim.scenario.schema import Scenario
from pdsim.search.keys import get_key
from tests.incidents.support import EXPECTED, HERE, ROOT, counterexample, is_incident

# With how many requests.
ANY_REQUEST_TRIGGERS = {
    "dp-idle-batch-misses-mlp-sync": 1,
    "replicated-kv-heads-mapped-by-modulo": 1,
    "hidden-state-not-transferred": 1,
    "state-transferred-by-block-id": 2,
}
TOPOLOGY = [
    f"{role}.{key}"
    for role in ("prefill", "decode")
    for key in ("replicas", "tp_size", "pp_size", "dp_size", "disable_overlap_schedule")
]
REPLAY = """
import json, sys, pdsim
results = [pdsim.run(path).result for path in sys.argv[1:]]
print(json.dumps([[result.verdict, result.digest] for result in results]))
"""

every_incident = pytest.mark.parametrize("name", EXPECTED)


def test_every_serving_incident_has_an_expectation_and_a_counterexample():
    paths = (ROOT / "scenarios/incidents").glob("*.yaml")
    serving = {path.stem for path in paths if isinstance(pdsim.load(path), Scenario)}
    stored = [*HERE.glob("counterexamples/*"), *ROOT.glob("scenarios/counterexamples/*.yaml")]
    assert serving == set(EXPECTED) == {path.stem.removesuffix("-case") for path in stored}


@every_incident
def test_it_gives_the_search_no_hint(name):
    incident, plain = pdsim.load(name), pdsim.load({"model": "toy"})
    assert incident.source.startswith("https://")
    for key in ("seed", "workload", "faults", "fuzz", "timing", "timeouts"):
        assert getattr(incident, key) == getattr(plain, key)


@every_incident
def test_its_counterexample_fails_as_reported_and_the_reference_passes(name):
    incident, case = pdsim.load(name), pdsim.load(counterexample(name))
    for key in ("patches", *TOPOLOGY):
        assert get_key(case, key) == get_key(incident, key)
    assert len(case.workload.script) <= 4 and len(case.faults) <= 3
    finding = pdsim.run(case).result.finding
    assert is_incident(name, finding), finding
    assert pdsim.run(case, ["patches=[]"]).result.finding is None


@every_incident
def test_a_benign_workload_passes_unless_any_request_triggers_it(name):
    requests = ANY_REQUEST_TRIGGERS.get(name, 12)
    workload = f"workload={{requests: {requests}, input_tokens: 24, output_tokens: 6}}"
    run = pdsim.run(name, [workload])
    if name in ANY_REQUEST_TRIGGERS:
        assert is_incident(name, run.result.finding), run.result.finding
    else:
        assert run.result.finding is None
        assert [record.outcome for record in run.requests] == ["completed"] * requests


def test_counterexamples_replay_alike_in_a_fresh_process():
    paths = [counterexample(name) for name in EXPECTED]
    replay = subprocess.run(
        [sys.executable, "-c", REPLAY, *paths], capture_output=True, timeout=120, check=True
    )
    here = [pdsim.run(path).result for path in paths]
    assert json.loads(replay.stdout) == [[result.verdict, result.digest] for result in here]
    assert len({result.digest for result in here}) == len(here)
