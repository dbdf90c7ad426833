"""The bundled counterexamples fail in the same way on real processes, over Mooncake."""

import pytest

import pdsim
from pdsim.scenario.resolve import resolve
from tests.backends.support import run_real
from tests.incidents.support import BUNDLED_CASES

MOONCAKE = ("cpu", "mooncake")


def test_the_cases_cover_a_deadlock_and_a_corruption():
    verdicts = [pdsim.run(name).result.verdict for name in BUNDLED_CASES]
    assert len(verdicts) >= 5
    assert {"deadlock", "corruption"} <= set(verdicts)
    assert "ok" not in verdicts


@pytest.mark.real
@pytest.mark.parametrize("name", BUNDLED_CASES)
def test_it_reproduces_where_the_reference_passes(name):
    simulated = pdsim.run(name).result.finding
    real = run_real(MOONCAKE, resolve(pdsim.load(name))).result
    assert real.verdict == simulated.verdict
    # Real memory has no provenance, so there a corruption shows only as a wrong token.
    is_corruption = real.verdict == "corruption"
    assert real.finding.mechanism == ("wrong token" if is_corruption else simulated.mechanism)
    assert run_real(MOONCAKE, resolve(pdsim.load(name, ["patches=[]"]))).result.finding is None
