import json
from pathlib import Path

import pytest

from pdsim.core.errors import InputError
from pdsim.scenario.bundled import bundled_scenarios
from pdsim.scenario.document import read_document
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_protocol
from pdsim.sim.protocol import run_in_simulator
from tests.protocols.cases import BROKEN, CORRECT, INCIDENTS, changed, repaired

REPORTS = Path(__file__).parents[3] / "shared/incidents/collectives.json"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("two-streams" in n)) for n in BROKEN]
)
def test_it_is_found_and_replayed_and_its_repair_passes(name):
    result, counterexample = check_protocol(load_scenario(name))
    assert (result.verdict, result.shortest) == (BROKEN[name], True)
    assert run_in_simulator(counterexample).finding == result.finding
    assert run_in_simulator(repaired(counterexample)).verdict == "ok"
    assert check_protocol(repaired(load_scenario(name)))[0].verdict == "ok"


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_one_passes(name):
    assert check_protocol(load_scenario(name))[0].verdict == "ok"


def test_validation_alone_refuses_the_oversized_message():
    with pytest.raises(InputError, match="larger than the workspace"):
        check_protocol(changed(load_scenario("message-exceeds-workspace"), validate_size=True))


@pytest.mark.parametrize("name", ["message-exceeds-workspace", "two-streams-one-workspace"])
def test_where_a_hang_was_reported_a_wrong_sum_may_come_sooner(name):
    assert check_protocol(changed(load_scenario(name), ignore=[]))[0].verdict == "corruption"


def test_every_bundled_protocol_scenario_is_listed():
    kinds = {
        n: read_document(p).data.get("kind", "serving") for n, p in bundled_scenarios().items()
    }
    assert {name for name, kind in kinds.items() if kind != "serving"} == {*BROKEN, *CORRECT}


@pytest.mark.skipif(not REPORTS.exists(), reason="needs the summaries of the reports")
def test_each_incident_has_its_reported_symptom():
    reports = {report["id"]: report for report in json.loads(REPORTS.read_text())}
    verdicts = {"hang": "deadlock", "corruption": "corruption"}
    assert {name: verdicts[report["symptom"]] for name, report in reports.items()} == INCIDENTS
    assert all(load_scenario(name).source == report["url"] for name, report in reports.items())
