"""Combinations of faults that take a long search to draw, and that `reference` comes through."""

from pathlib import Path

import pytest

import pdsim

CASES = sorted((Path(__file__).parents[1] / "cases" / "reference").glob("*.yaml"))


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_the_reference_comes_through(case):
    result = pdsim.run(case).result
    assert (result.verdict, result.finding) == ("ok", None)
    assert not [note for note in result.notes if "never took effect" in note]
