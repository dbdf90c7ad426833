"""Saves what a search found as a scenario that `pdsim run` replays."""

import os
import shlex
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.core.files import write_new
from pdsim.core.findings import Finding
from pdsim.scenario.load import AnyScenario, Source, dump_scenario


def counterexample_folder(out: str | os.PathLike[str] | None) -> Path:
    return Path("counterexamples" if out is None else out)


def save_counterexample(
    counterexample: AnyScenario,
    finding: Finding,
    source: Source,
    out: str | os.PathLike[str] | None,
) -> str:
    """Gives the file's path, and puts the command that replays it in the finding."""
    folder = counterexample_folder(out)
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "scenario"
    text = dump_scenario(counterexample, relative_to=folder)
    try:
        path = write_new(folder / f"{name}-{finding.verdict}.yaml", text)
    except InputError as error:
        # The search may have been long, and this is the only copy.
        raise InputError(f"{error}. It would have held:\n{dump_scenario(counterexample)}") from None
    finding.replay = shlex.join(["pdsim", "run", str(path)])
    return str(path)
