"""Holding findings and models against the engines themselves."""

import os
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
from pdsim.backends.engines import ENGINES, refuse_stray_options
from pdsim.core.errors import InputError
from pdsim.core.files import write_atomic, write_new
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
    from pdsim.study.engines.confirm import Confirmation
    from pdsim.study.engines.differential import Differential


def confirm(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    seed: int | None = None,
    out: FilePath | None = None,
    timeout_s: float | None = None,
    backend: str = "sglang",
    transport: str | None = None,
    engine_python: str | None = None,
    engine_path: FilePath | None = None,
    reproducer: FilePath | None = None,
    sglang_python: str | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    on_done: Callable[["Confirmation"], None] | None = None,
) -> "Confirmation":
    """Runs a counterexample over the engine's real transport, and a control without its trigger.

    If that confirms it, `reproducer` is written: a test that needs the engine, and no pdsim.
    """
    from pdsim.study.engines.confirm import run_confirmation
    from pdsim.study.engines.reproducer import reproducer as reproducer_text

    if backend not in ENGINES:
        raise InputError(f"`confirm` runs an engine; use --backend {' or '.join(ENGINES)}")
    overrides = with_seed(overrides, seed)
    options = RunOptions(
        transport=transport,
        timeout_s=timeout_s,
        sglang_python=sglang_python,
        engine_python=engine_python,
        engine_path=None if engine_path is None else os.fspath(engine_path),
        engine_logs=None if out is None else str(Path(out) / "engine"),
    )
    refuse_stray_options(backend, options)
    with open_scenario(scenario, overrides) as loaded:
        prepare_out(out, REPORTED_FILES, loaded, scenario)
        if reproducer is not None:
            prepare_out(Path(reproducer).parent, [Path(reproducer).name], loaded, scenario)
        confirmed = run_confirmation(backend, deployable(loaded), options, on_step)
    confirmation = confirmed.confirmation
    with delivering(confirmation, on_done):
        if reproducer is not None and confirmation.status == "confirmed":
            write_atomic(Path(reproducer), reproducer_text(backend, confirmed))
            confirmation.reproducer = os.fspath(reproducer)
        elif reproducer is not None:
            confirmation.notes.append("no reproducer was written, since nothing was confirmed")
        store(out, confirmation, loaded, scenario)
    return confirmation


def differ(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    examples: int = 100,
    seed: int | None = None,
    out: FilePath | None = None,
    engine_python: str | None = None,
    sglang_python: str | None = None,
    on_progress: OnProgress | None = None,
    on_done: Callable[["Differential"], None] | None = None,
) -> "Differential":
    """Runs drawn scenarios on the model of a release, and on the release itself.

    Those that differ are saved in `out`, or else in ./counterexamples.
    """
    from pdsim.study.engines.differential import differ

    def save(case: Scenario) -> str:
        folder = counterexample_folder(out)
        text = dump_scenario(case, relative_to=folder)
        return str(write_new(folder / f"{case.scheduler}-differs.yaml", text))

    overrides = with_seed(overrides, seed)
    with open_scenario(scenario, overrides) as loaded:
        prepare_out(out, [RESULT_FILE], loaded, scenario)
        python = engine_python or sglang_python
        result = differ(deployable(loaded), examples, python, save, on_progress)
    with delivering(result, on_done):
        if out is not None:
            write_result(Path(out), result)
    return result
