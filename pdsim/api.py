"""The public Python API. Each name in `__all__` is also an attribute of `pdsim`."""

import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from pdsim.backends import find_backend
from pdsim.errors import InputError
from pdsim.events import Observer
from pdsim.files import prepare_folder
from pdsim.report.store import RUN_FILES, read_result, write_run
from pdsim.result import Run, RunOptions
from pdsim.scenario.load import AnyScenario, Source, load_scenario, open_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workloads import open_workload, workload_notes

__all__ = ["InputError", "load", "read_result", "run"]

FilePath = str | os.PathLike[str]


def load(scenario: Source, overrides: Iterable[str] = ()) -> AnyScenario:
    """Reads and checks a path, a bundled name or a mapping. Overrides are `dotted.key=value`."""
    return load_scenario(scenario, overrides)


def run(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    backend: str = "sim",
    transport: str | None = None,
    trace: FilePath | None = None,
    seed: int | None = None,
    out: FilePath | None = None,
    literal: bool = False,
    timeout_s: float | None = None,
    sglang_python: str | None = None,
    observers: Iterable[Observer] = (),
    on_progress: Callable[[int, int | None], None] | None = None,
    on_done: Callable[[Run], None] | None = None,
) -> Run:
    """One run, as `pdsim run` does it. A finding is returned; only bad input raises.

    `on_done` is given the run even if `out` then turns out to be full.
    """
    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    options = RunOptions(
        transport=transport,
        literal=literal,
        timeout_s=timeout_s,
        sglang_python=sglang_python,
        observers=tuple(observers),
        on_progress=on_progress,
    )
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        if not isinstance(loaded, Scenario):
            raise InputError("this is not a serving scenario")
        deployment = resolve(loaded)
        if out is not None:
            prepare_folder(Path(out), RUN_FILES, filter(None, [loaded.workload.trace]))
        workload = open_workload(loaded)
        outcome = find_backend(backend)(deployment, workload, options)
    outcome.result.notes = workload_notes(workload) + outcome.result.notes
    if outcome.result.finding and isinstance(scenario, str | os.PathLike):
        outcome.result.finding.replay = _replay(scenario, overrides, backend, trace, options)
    try:
        if out is not None:
            write_run(Path(out), outcome)
    finally:
        if on_done:
            on_done(outcome)
    return outcome


def _replay(
    scenario: FilePath,
    overrides: list[str],
    backend: str,
    trace: FilePath | None,
    options: RunOptions,
) -> str:
    flags = [
        ("--trace", trace),
        *(("--set", override) for override in overrides),
        ("--backend", None if backend == "sim" else backend),
        ("--transport", options.transport),
        ("--timeout", options.timeout_s),
        ("--sglang-python", options.sglang_python),
    ]
    words = [word for flag, value in flags if value is not None for word in (flag, str(value))]
    literal = ["--literal"] if options.literal else []
    return shlex.join(["pdsim", "run", os.fspath(scenario), *words, *literal])
