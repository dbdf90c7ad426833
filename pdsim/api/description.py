"""Seeing what was read from a scenario, without running it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pdsim.api.common import serving
from pdsim.scenario.load import Source, open_scenario

if TYPE_CHECKING:
    from pdsim.study.describe import Description


def describe(scenario: Source, overrides: Iterable[str] = ()) -> "Description":
    """The model's layers and sizes, and each side's pools. It answers even if they do not fit."""
    from pdsim.study.describe import describe

    with open_scenario(scenario, overrides) as loaded:
        return describe(serving(loaded))
