"""Looking for bugs: by drawing cases, or by trying every interleaving."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from pdsim.api.common import (
    FilePath,
    OnProgress,
    delivering,
    prepare_out,
    replay_command,
    store,
    with_kernels,
    with_seed,
)
from pdsim.core.errors import InputError
from pdsim.core.interrupts import watching_interrupts
from pdsim.protocols.results import CheckResult
from pdsim.report.counterexample import EarlySaver, save_counterexample
from pdsim.report.store import REPORTED_FILES
from pdsim.scenario.load import Source, load_scenario, open_scenario
from pdsim.scenario.schema import Scenario
from pdsim.search.gate.options import EngineOptions
from pdsim.search.results import FuzzResult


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
    engine_python: str | None = None,
    engine_path: FilePath | None = None,
    against_path: FilePath | None = None,
    kernels: FilePath | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    on_progress: OnProgress | None = None,
    on_done: Callable[[FuzzResult], None] | None = None,
) -> FuzzResult:
    """A search, as `pdsim fuzz` does it: until it stops seeing anything new, unless given a limit.

    Counterexamples are saved in `out`, or else in ./counterexamples. `on_done` is given the result
    even if saving fails. Without `seed`, the failures of earlier searches are tried first.
    """
    from pdsim.search.fuzz import FuzzOptions
    from pdsim.search.orderly import search_in_good_order

    overrides = with_kernels(with_seed(overrides, seed), kernels)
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
        engine=EngineOptions.of(engine_python, engine_path, against_path, out),
    )
    with watching_interrupts() as interrupts:
        with open_scenario(scenario, overrides) as loaded:
            prepare_out(out, REPORTED_FILES, loaded, scenario)
            saver = EarlySaver(scenario, out)
            result, counterexamples = search_in_good_order(
                loaded, replace(options, on_case=saver), interrupts, saver.cases, seed is None
            )
        with delivering(result, on_done):
            for bug, counterexample in zip(result.findings, counterexamples, strict=True):
                bug.counterexample = save_counterexample(counterexample, bug.finding, scenario, out)
                bug.finding.replay = replay_command(
                    bug.counterexample,
                    [],
                    backend,
                    None,
                    options.engine.to_replay(bug, options.for_run),
                )
                if bug.finding is result.finding:
                    result.counterexample = bug.counterexample
            store(out, result, loaded, scenario)
    return result


def assert_no_findings(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    examples: int | None = None,
    against: "Source | None" = None,
    seed: int | None = None,
    out: FilePath | None = None,
) -> FuzzResult:
    """For a test suite: a search whose length no clock decides. It fails with what it found."""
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
    kernels: FilePath | None = None,
    on_progress: OnProgress | None = None,
    on_done: Callable[[CheckResult], None] | None = None,
) -> CheckResult:
    """Every interleaving of a flag protocol, as `pdsim check` does it.

    A counterexample is saved in `out`, or else in ./counterexamples. `on_done` is given the result
    even if saving fails.
    """
    from pdsim.search.exhaustive.check import check_protocol

    overrides = with_kernels(with_seed(overrides, seed), kernels)
    with watching_interrupts() as interrupts, open_scenario(scenario, overrides) as loaded:
        if isinstance(loaded, Scenario):
            raise InputError(
                "`check` takes a flag protocol, such as `kind: allreduce`; "
                "search a serving scenario with `fuzz`"
            )
        prepare_out(out, REPORTED_FILES, loaded, scenario)
        result, counterexample = check_protocol(loaded, interrupts.checking(on_progress))
    with delivering(result, on_done):
        if counterexample and result.finding:
            result.counterexample = save_counterexample(
                counterexample, result.finding, scenario, out
            )
        store(out, result, loaded, scenario)
    return result
