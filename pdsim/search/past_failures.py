"""Counterexamples of earlier searches, kept in Hypothesis's example database to be tried first."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from hypothesis.database import DirectoryBasedExampleDatabase

from pdsim.core.errors import InputError
from pdsim.scenario.load import scenario_from_dict
from pdsim.scenario.schema import Scenario
from pdsim.search.plans import plain


class PastFailures:
    """Of searches with the same topology, scheduler, names of patches and `fuzz` block."""

    def __init__(self, base: Scenario, backend: str) -> None:
        folder = os.environ.get("HYPOTHESIS_STORAGE_DIRECTORY", ".hypothesis")
        self._database = DirectoryBasedExampleDatabase(Path(folder, "examples").absolute())
        searched = msgspec.structs.replace(plain(base), seed=0, fuzz=base.fuzz)
        self._key = msgspec.json.encode(["pdsim", backend, searched], order="sorted")

    def __iter__(self) -> Iterator[Scenario]:
        for stored in sorted(self._database.fetch(self._key)):
            with suppress(InputError, msgspec.DecodeError):  # such as one from a later pdsim
                if isinstance(
                    scenario := scenario_from_dict(msgspec.json.decode(stored)), Scenario
                ):
                    yield scenario

    def add(self, scenario: Scenario) -> None:
        self._database.save(self._key, msgspec.json.encode(scenario))

    def remove(self, scenario: Scenario) -> None:
        self._database.delete(self._key, msgspec.json.encode(scenario))
