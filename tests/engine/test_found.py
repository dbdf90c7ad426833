"""Cases in which a search once found fault with `reference`, or with the judge."""

from pathlib import Path

import pytest

import pdsim

CASES = sorted(Path(__file__).with_name("found").glob("*.yaml"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_it_passes(path):
    assert pdsim.run(path).result.finding is None
