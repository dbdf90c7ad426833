"""What the fuzzer found in simulation happens on real ranks too, and only with the patch."""

from pathlib import Path

import pytest

from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from tests.backends.support import run_real, world

FOLDER = Path(__file__).parents[1] / "incidents" / "counterexamples"
VERDICTS = {
    "chunk-sent-before-forward-finishes": "corruption",
    "h6-failed-lookup-lifted-to-ready": "crash",
    "metadata-slot-leak-on-waiting-queue-abort": "leak",
    "dp-idle-batch-misses-mlp-sync": "deadlock",
    "metadata-ready-checked-after-consensus": "divergence",
}


@pytest.mark.parametrize("name", VERDICTS)
@pytest.mark.parametrize("backend", [world("cpu", "mooncake"), world("gpu", "mooncake")])
def test_replay(backend, name, record_property):
    record_property("row", name)
    reference, patched = (
        run_real(backend, resolve(load_scenario(FOLDER / f"{name}.yaml", overrides))).result
        for overrides in (["patches=[]"], [])
    )
    record_property("cell", f"{patched.verdict}; `reference` {reference.verdict}")
    assert (reference.verdict, reference.finding) == ("ok", None)
    assert patched.verdict == VERDICTS[name]
