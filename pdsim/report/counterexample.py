"""Saves what a search found as a scenario that `pdsim run` replays."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.core.errors import InputError
from pdsim.core.files import write_new
from pdsim.core.findings import Finding
from pdsim.scenario.load import AnyScenario, Source, dump_scenario

if TYPE_CHECKING:
    from pdsim.search.exploration import Case


def counterexample_folder(out: str | os.PathLike[str] | None) -> Path:
    return Path("counterexamples" if out is None else out)


def save_counterexample(
    counterexample: AnyScenario,
    finding: Finding,
    source: Source,
    out: str | os.PathLike[str] | None,
) -> str:
    """Gives the file's path, and puts the command that replays it in the finding."""
    text = dump_scenario(counterexample, relative_to=counterexample_folder(out))
    try:
        path = write_new(_path(finding, source, out), text)
    except InputError as error:
        # The search may have been long, and this is the only copy.
        raise InputError(f"{error}. It would have held:\n{dump_scenario(counterexample)}") from None
    finding.replay = shlex.join(["pdsim", "run", str(path)])
    return str(path)


class EarlySaver:
    """Puts each case on disk as soon as it is found, so that even a killed search leaves it."""

    def __init__(self, source: Source, out: str | os.PathLike[str] | None) -> None:
        self.cases: list[Case] = []
        self._source, self._out = source, out
        self._own_file: Path | None = None  # of the latest case, unless it was there before

    def __call__(self, found: "Case", smaller: "Case | None") -> None:
        folder = counterexample_folder(self._out)
        if smaller is not found:
            self.cases.pop()
        self.cases += [smaller] if smaller else []
        with suppress(InputError, OSError):  # the last save says what is wrong
            unshrunk, self._own_file = self._own_file, None
            if smaller is not found and unshrunk:
                unshrunk.rename(aside := unshrunk.with_suffix(".unshrunk"))
                self._save(smaller, folder)
                aside.unlink()
            else:
                self._save(smaller, folder)

    def _save(self, case: "Case | None", folder: Path) -> None:
        if case:
            before = set(folder.glob("*.yaml"))
            text = dump_scenario(case.scenario, relative_to=folder)
            path = write_new(_path(case.finding, self._source, self._out), text)
            self._own_file = None if path in before else path


def _path(finding: Finding, source: Source, out: str | os.PathLike[str] | None) -> Path:
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "scenario"
    return counterexample_folder(out) / f"{name}-{finding.verdict}.yaml"
