"""The environments that `make sglang` builds. A test is skipped without the one that it needs."""

from pathlib import Path

import pytest

from pdsim.scenario.sglang import RELEASES

PYTHONS = {
    scheduler: Path(__file__).parents[2] / f".venv-sglang-{release}/bin/python"
    for scheduler, release in RELEASES.items()
}


def needs(scheduler):
    reason = f"run `make sglang SGLANG={RELEASES[scheduler]}`"
    return pytest.mark.skipif(not PYTHONS[scheduler].exists(), reason=reason)


needs_old, needs_new = map(needs, RELEASES)
each_release = pytest.mark.parametrize(
    "scheduler", [pytest.param(scheduler, marks=needs(scheduler)) for scheduler in RELEASES]
)
