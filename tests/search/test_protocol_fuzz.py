import pytest

from pdsim.scenario.load import load_scenario
from pdsim.search.protocol_fuzz import fuzz_protocol
from pdsim.sim.protocol import run_in_simulator
from tests.protocols.cases import BROKEN, repaired, scenario


def fuzz(given, examples):
    return fuzz_protocol(given, seconds=None, examples=examples)


def test_it_shrinks_a_race_to_its_one_delay():
    campaign = fuzz(scenario(buffers=2, calls=[1, 1, 1]), 2000)
    assert campaign.verdict == "deadlock"
    assert len(campaign.counterexample.delays) == 1
    assert run_in_simulator(campaign.counterexample).finding == campaign.finding


def test_it_stops_at_either_limit():
    campaign = fuzz(scenario(), 30)
    assert (campaign.verdict, campaign.executions, campaign.counterexample) == ("ok", 30, None)
    assert fuzz_protocol(scenario(), seconds=0, examples=None).executions == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKEN)
def test_it_finds_each_bundled_bug_and_nothing_in_its_repair(name):
    given = load_scenario(name)
    assert fuzz(given, 5000).finding is not None
    assert fuzz(repaired(given), 100).verdict == "ok"
