"""The public Python API. Each name in `__all__` is also an attribute of `pdsim`."""

import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.backends import find_backend, find_protocol_backend
from pdsim.errors import InputError
from pdsim.events import Observer
from pdsim.files import prepare_folder, write_new
from pdsim.protocols.results import CheckResult
from pdsim.report.counterexample import save_counterexample
from pdsim.report.html import write_report
from pdsim.report.html.recorder import Recorder
from pdsim.report.store import (
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILES,
    read_result,
    write_result,
    write_run,
)
from pdsim.result import Run, RunOptions
from pdsim.scenario.colocated import refuse_colocated
from pdsim.scenario.hardware import Hardware
from pdsim.scenario.load import AnyScenario, Source, dump_scenario, load_scenario, open_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workloads import open_workload, workload_notes

if TYPE_CHECKING:
    from pdsim.study.sglang.confirm import Confirmation
    from pdsim.study.sglang.differential import Differential
    from pdsim.study.validate.result import Validation
from pdsim.search.results import FuzzResult

__all__ = [
    "InputError",
    "assert_no_findings",
    "calibrate",
    "check",
    "confirm",
    "differ",
    "fuzz",
    "load",
    "read_result",
    "run",
    "validate",
]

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
    perfetto: FilePath | None = None,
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
    recorder = None
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        if isinstance(loaded, Scenario):
            if backend != "sim":
                refuse_colocated(loaded, f"--backend {backend}")
            deployment = resolve(loaded)
            inputs = (scenario, loaded.workload.trace, loaded.hardware)
            if out is not None:
                prepare_folder(Path(out), RUN_FILES, inputs)
                recorder = Recorder(deployment)
                options = replace(options, observers=(*options.observers, recorder))
            workload, execute = open_workload(loaded), find_backend(backend)
            if perfetto is None:
                outcome = execute(deployment, workload, options)
            else:
                from pdsim.report.perfetto import tracing

                prepare_folder(Path(perfetto).parent, [Path(perfetto).name], inputs)
                with tracing(Path(perfetto), deployment, options, backend == "sim") as traced:
                    outcome = execute(deployment, workload, traced)
            outcome.result.notes = workload_notes(workload) + outcome.result.notes
        elif perfetto is not None:
            raise InputError("--perfetto is for serving scenarios; --out draws a protocol's steps")
        else:
            if out is not None:
                prepare_folder(Path(out), RUN_FILES)
            outcome = Run(find_protocol_backend(backend, transport)(loaded), [])
    if outcome.result.finding and isinstance(scenario, str | os.PathLike):
        outcome.result.finding.replay = _replay(scenario, overrides, backend, trace, options)
    try:
        if out is not None:
            write_run(Path(out), outcome)
            write_report(Path(out), outcome, loaded, scenario, recorder)
    finally:
        if on_done:
            on_done(outcome)
    return outcome


def fuzz(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    seconds: float | None = None,
    examples: int | None = None,
    keep_going: bool = False,
    against: "Source | None" = None,
    backend: str = "sim",
    transport: str | None = None,
    seed: int | None = None,
    out: FilePath | None = None,
    sglang_python: str | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    on_progress: Callable[[int, int | None], None] | None = None,
    on_done: Callable[[FuzzResult], None] | None = None,
) -> FuzzResult:
    """A search, as `pdsim fuzz` does it: for 30 seconds, unless given another limit.

    Counterexamples are saved in `out`, or else in ./counterexamples. `on_done` is given the result
    even if saving fails.
    """
    from pdsim.search.fuzz import FuzzOptions, search

    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    base = None if against is None else load_scenario(against)
    options = FuzzOptions(
        seconds,
        examples,
        keep_going,
        base,
        backend,
        transport,
        sglang_python,
        on_progress,
        jobs,
        cluster,
    )
    with open_scenario(scenario, overrides) as loaded:
        if out is not None:
            prepare_folder(Path(out), [RESULT_FILE, REPORT_FILE])
        result, counterexamples = search(loaded, options)
    try:
        for bug, counterexample in zip(result.findings, counterexamples, strict=True):
            bug.counterexample = save_counterexample(counterexample, bug.finding, scenario, out)
            bug.finding.replay = _replay(bug.counterexample, [], backend, None, options.for_run)
            if bug.finding is result.finding:
                result.counterexample = bug.counterexample
        if out is not None:
            write_result(Path(out), result)
            write_report(Path(out), result, loaded, scenario)
    finally:
        if on_done:
            on_done(result)
    return result


def assert_no_findings(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    examples: int = 1000,
    against: "Source | None" = None,
    seed: int | None = None,
    out: FilePath | None = None,
) -> FuzzResult:
    """For a test suite: a search that is the same every time, and fails with what it found."""
    from pdsim.report.fuzz import render_fuzz

    __tracebackhide__ = True
    result = fuzz(scenario, overrides, examples=examples, against=against, seed=seed, out=out)
    if result.interrupted:
        raise KeyboardInterrupt
    if result.verdict != "ok":
        raise AssertionError(render_fuzz(result))
    return result


def check(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    seed: int | None = None,
    out: FilePath | None = None,
    on_progress: Callable[[int, int | None], None] | None = None,
    on_done: Callable[[CheckResult], None] | None = None,
) -> CheckResult:
    """Every interleaving of a flag protocol, as `pdsim check` does it.

    A counterexample is saved in `out`, or else in ./counterexamples. `on_done` is given the result
    even if saving fails.
    """
    from pdsim.search.exhaustive.check import check_protocol

    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    with open_scenario(scenario, overrides) as loaded:
        if isinstance(loaded, Scenario):
            raise InputError(
                "`check` takes a flag protocol, such as `kind: allreduce`; "
                "search a serving scenario with `fuzz`"
            )
        if out is not None:
            prepare_folder(Path(out), [RESULT_FILE, REPORT_FILE])
        result, counterexample = check_protocol(loaded, on_progress)
    try:
        if counterexample and result.finding:
            result.counterexample = save_counterexample(
                counterexample, result.finding, scenario, out
            )
        if out is not None:
            write_result(Path(out), result)
            write_report(Path(out), result, loaded, scenario)
    finally:
        if on_done:
            on_done(result)
    return result


def calibrate(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    out: FilePath,
    backend: str = "gpu",
    transports: Iterable[str] = (),
    timings: FilePath | None = None,
    on_step: Callable[[str], None] = lambda step: None,
) -> Hardware:
    """Times the scenario's model here, or fits `timings`, and writes `out`/profile.yaml."""
    from pdsim.study.calibrate.run import calibrate

    # Unchecked, since its hardware may be an old calibration that this one is to replace.
    loaded = _serving(load_scenario(scenario, overrides, validate=False))
    timings_file = None if timings is None else Path(timings)
    return calibrate(loaded, backend, list(transports), timings_file, Path(out), on_step)


def validate(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    backend: str = "gpu",
    transport: str | None = None,
    measured: FilePath | None = None,
    runs: int = 3,
    tolerance_percent: float = 5,
    p99_tolerance_percent: float = 15,
    trace: FilePath | None = None,
    seed: int | None = None,
    out: FilePath | None = None,
    timeout_s: float | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    on_done: Callable[["Validation"], None] | None = None,
) -> "Validation":
    """Sets a simulation beside real runs, or beside the bench_serving result `measured`."""
    from pdsim.study.validate.compare import Tolerances
    from pdsim.study.validate.run import RealRuns, validate

    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    real = RealRuns(backend, transport, runs, timeout_s)
    tolerances = Tolerances(tolerance_percent / 100, p99_tolerance_percent / 100)
    measured_file = None if measured is None else Path(measured)
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        if out is not None:
            prepare_folder(
                Path(out), [RESULT_FILE, REPORT_FILE], [str(measured)] if measured else []
            )
        validation = validate(_serving(loaded), real, measured_file, tolerances, on_step)
    try:
        if out is not None:
            write_result(Path(out), validation)
            write_report(Path(out), validation, loaded, scenario)
    finally:
        if on_done:
            on_done(validation)
    return validation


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

    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    options = RunOptions(timeout_s=timeout_s, sglang_python=sglang_python)
    with open_scenario(scenario, overrides) as loaded:
        if out is not None:
            prepare_folder(Path(out), [RESULT_FILE, REPORT_FILE], [])
        confirmation = confirm(_serving(loaded), options, on_step)
    try:
        if out is not None:
            write_result(Path(out), confirmation)
            write_report(Path(out), confirmation, loaded, scenario)
    finally:
        if on_done:
            on_done(confirmation)
    return confirmation


def differ(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    examples: int = 100,
    seed: int | None = None,
    out: FilePath | None = None,
    sglang_python: str | None = None,
    on_progress: Callable[[int, int | None], None] | None = None,
    on_done: Callable[["Differential"], None] | None = None,
) -> "Differential":
    """Runs drawn scenarios on the model of an SGLang release, and on the release itself.

    Those that differ are saved in `out`, or else in ./counterexamples.
    """
    from pdsim.study.sglang.differential import differ

    def save(case: Scenario) -> str:
        folder = Path("counterexamples" if out is None else out)
        text = dump_scenario(case, relative_to=folder)
        return str(write_new(folder / f"{case.scheduler}-differs.yaml", text))

    overrides = [*overrides, *([] if seed is None else [f"seed={seed}"])]
    with open_scenario(scenario, overrides) as loaded:
        if out is not None:
            prepare_folder(Path(out), [RESULT_FILE], [])
        result = differ(_serving(loaded), examples, sglang_python, save, on_progress)
    try:
        if out is not None:
            write_result(Path(out), result)
    finally:
        if on_done:
            on_done(result)
    return result


def _serving(scenario: AnyScenario) -> Scenario:
    if not isinstance(scenario, Scenario):
        raise InputError("this is a protocol scenario; name a serving one, such as quickstart")
    refuse_colocated(scenario, "a real run")
    return scenario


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
