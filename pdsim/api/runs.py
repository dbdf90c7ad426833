"""Loading a scenario, and running it once."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from pdsim.api.common import (
    FilePath,
    OnProgress,
    delivering,
    prepare_out,
    replay_command,
    with_kernels,
    with_seed,
)
from pdsim.backends import find_backend, find_protocol_backend
from pdsim.backends.engines import refuse_stray_options, unused_keys
from pdsim.core.errors import InputError
from pdsim.core.events import Observer
from pdsim.core.result import Run, RunOptions
from pdsim.report.html import write_report
from pdsim.report.html.recorder import Recorder
from pdsim.report.store import (
    RUN_FILES,
    write_run,
)
from pdsim.scenario.load import AnyScenario, Source, load_scenario, open_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.workloads import open_workload, workload_notes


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
    perfetto: FilePath | None = None,
    literal: bool = False,
    timeout_s: float | None = None,
    sglang_python: str | None = None,
    engine_python: str | None = None,
    engine_path: FilePath | None = None,
    kernels: FilePath | None = None,
    observers: Iterable[Observer] = (),
    on_progress: OnProgress | None = None,
    on_done: Callable[[Run], None] | None = None,
) -> Run:
    """One run, as `pdsim run` does it. A finding is returned; only bad input raises.

    `on_done` is given the run even if `out` then turns out to be full.
    """
    overrides = with_kernels(with_seed(overrides, seed), kernels)
    options = RunOptions(
        transport=transport,
        literal=literal,
        timeout_s=timeout_s,
        sglang_python=sglang_python,
        observers=tuple(observers),
        on_progress=on_progress,
        engine_python=engine_python,
        engine_path=None if engine_path is None else os.fspath(engine_path),
        engine_logs=None if out is None else str(Path(out) / "engine"),
    )
    refuse_stray_options(backend, options)
    recorder = None
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        if isinstance(loaded, Scenario):
            deployment = resolve(loaded)
            prepare_out(out, RUN_FILES, loaded, scenario)
            if out is not None:
                recorder = Recorder(deployment)
                options = replace(options, observers=(*options.observers, recorder))
            workload, execute = open_workload(loaded), find_backend(backend)
            if perfetto is None:
                outcome = execute(deployment, workload, options)
            else:
                from pdsim.report.perfetto import tracing

                prepare_out(Path(perfetto).parent, [Path(perfetto).name], loaded, scenario)
                with tracing(Path(perfetto), deployment, options, backend == "sim") as traced:
                    outcome = execute(deployment, workload, traced)
            outcome.result.notes = workload_notes(workload) + outcome.result.notes
            outcome.result.notes += unused_keys(backend, loaded)
        elif perfetto is not None:
            raise InputError("--perfetto is for serving scenarios; --out draws a protocol's steps")
        else:
            prepare_out(out, RUN_FILES, loaded, scenario)
            outcome = Run(find_protocol_backend(backend, transport)(loaded), [])
    if outcome.result.finding and isinstance(scenario, str | os.PathLike):
        outcome.result.finding.replay = replay_command(scenario, overrides, backend, trace, options)
    with delivering(outcome, on_done):
        if out is not None:
            write_run(Path(out), outcome)
            write_report(Path(out), outcome, loaded, scenario, recorder)
    return outcome
