"""Holding the simulator against SGLang itself."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.api.common import (
    FilePath,
    OnProgress,
    delivering,
    deployable,
    prepare_out,
    store,
    with_seed,
)
from pdsim.core.files import write_new
from pdsim.core.result import RunOptions
from pdsim.report.counterexample import counterexample_folder
from pdsim.report.store import (
    REPORTED_FILES,
    RESULT_FILE,
    write_result,
)
from pdsim.scenario.load import Source, dump_scenario, open_scenario
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.study.sglang.confirm import Confirmation
    from pdsim.study.sglang.differential import Differential


def confirm(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    seed: int | None = None,
    out: FilePath | None = None,
    timeout_s: float | None = None,
    sglang_python: str | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    on_done: Callable[["Confirmation"], None] | None = None,
) -> "Confirmation":
    """Runs a counterexample on SGLang itself, and then a control without its trigger."""
    from pdsim.study.sglang.confirm import confirm

    overrides = with_seed(overrides, seed)
    options = RunOptions(timeout_s=timeout_s, sglang_python=sglang_python)
    with open_scenario(scenario, overrides) as loaded:
        prepare_out(out, REPORTED_FILES, loaded, scenario)
        confirmation = confirm(deployable(loaded), options, on_step)
    with delivering(confirmation, on_done):
        store(out, confirmation, loaded, scenario)
    return confirmation


def differ(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    examples: int = 100,
    seed: int | None = None,
    out: FilePath | None = None,
    sglang_python: str | None = None,
    on_progress: OnProgress | None = None,
    on_done: Callable[["Differential"], None] | None = None,
) -> "Differential":
    """Runs drawn scenarios on the model of an SGLang release, and on the release itself.

    Those that differ are saved in `out`, or else in ./counterexamples.
    """
    from pdsim.study.sglang.differential import differ

    def save(case: Scenario) -> str:
        folder = counterexample_folder(out)
        text = dump_scenario(case, relative_to=folder)
        return str(write_new(folder / f"{case.scheduler}-differs.yaml", text))

    overrides = with_seed(overrides, seed)
    with open_scenario(scenario, overrides) as loaded:
        prepare_out(out, [RESULT_FILE], loaded, scenario)
        result = differ(deployable(loaded), examples, sglang_python, save, on_progress)
    with delivering(result, on_done):
        if out is not None:
            write_result(Path(out), result)
    return result
