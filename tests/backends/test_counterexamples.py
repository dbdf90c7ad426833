"""What the fuzzer found in simulation happens on a GPU too, and only with the patch.

tests/incidents/test_real.py does the same on the CPU.
"""

import pytest

from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from tests.backends.support import run_real, run_simulated, world
from tests.incidents.support import BUNDLED_CASES


def ranks_of(name):
    return str(resolve(load_scenario(name)).layouts)


@pytest.mark.parametrize("name", sorted(BUNDLED_CASES, key=ranks_of))
@pytest.mark.parametrize("backend", [world("gpu", "mooncake")])
def test_replay(backend, name, record_property):
    record_property("row", name)
    patched, reference = (resolve(load_scenario(name, keys)) for keys in ([], ["patches=[]"]))
    assert run_real(backend, reference).result.finding is None
    verdict = run_real(backend, patched).result.verdict
    record_property("cell", f"{verdict}, as simulated; `reference` ok")
    assert verdict == run_simulated(patched).result.verdict != "ok"
