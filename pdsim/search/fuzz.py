"""Chooses the search for a scenario's kind."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pdsim.backends import open_backend
from pdsim.backends.engines import ENGINES, refuse_stray_options
from pdsim.core.errors import InputError
from pdsim.core.result import RunOptions
from pdsim.scenario.load import AnyScenario
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import executor_for
from pdsim.search.explore import Budget, Case
from pdsim.search.gate.options import EngineOptions
from pdsim.search.gate.search import search_engine
from pdsim.search.parallel import fuzz_protocol_on
from pdsim.search.plans import with_a_toy
from pdsim.search.protocol_fuzz import fuzz_protocol
from pdsim.search.results import FoundBug, FuzzResult
from pdsim.search.serving_fuzz import OnProgress, fuzz_serving
from pdsim.workers.base import Workers
from pdsim.workers.choice import open_workers

_DEFAULT_SECONDS = 30  # for a flag protocol, or on real processes


@dataclass(frozen=True)
class FuzzOptions:
    seconds: float | None = None
    examples: int | None = None
    keep_going: bool = False
    against: "AnyScenario | None" = None
    backend: str = "sim"
    transport: str | None = None
    sglang_python: str | None = None
    on_progress: OnProgress | None = None
    jobs: int | None = None
    cluster: str | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)
    tried_first: Sequence[Scenario] = ()
    on_case: Callable[[Case, Case | None], None] = lambda found, smaller: None

    @property
    def budget(self) -> Budget:
        is_open = self.seconds is None and self.examples is None
        seconds = _DEFAULT_SECONDS if is_open else self.seconds
        return Budget(
            seconds,
            self.examples,
            self.keep_going,
            tried_first=self.tried_first,
            on_case=self.on_case,
        )

    @property
    def for_run(self) -> RunOptions:
        options = RunOptions(transport=self.transport, sglang_python=self.sglang_python)
        return self.engine.added_to(options, self.backend)


def search(scenario: AnyScenario, options: FuzzOptions) -> tuple[FuzzResult, list[AnyScenario]]:
    """The result, and a counterexample for each of its findings."""
    refuse_stray_options(options.backend, options.for_run, options.engine.against_path)
    if options.backend in ENGINES and isinstance(scenario, Scenario):
        return _search_engine(scenario, options)
    if options.jobs in (None, 1) and options.cluster is None:
        return _search(scenario, options, None)
    if options.backend != "sim" or options.transport:
        raise InputError(
            "--jobs and --cluster search the simulator or an engine; drop --backend and --transport"
        )
    with open_workers(options.jobs, options.cluster) as workers:
        return _search(scenario, options, workers)


def _search(
    scenario: AnyScenario, options: FuzzOptions, workers: Workers | None
) -> tuple[FuzzResult, list[AnyScenario]]:
    if not isinstance(scenario, Scenario):
        return _search_protocol(scenario, options, workers)
    if options.against is not None and not isinstance(options.against, Scenario):
        raise InputError("--against must name a serving scenario, whose scheduler is the base")
    budget = options.budget
    if options.backend == "sim":
        scenario = with_a_toy(scenario)
        if options.seconds is None and options.examples is None:
            budget = replace(budget, seconds=None, ends_when_dry=True)
    else:
        budget = replace(budget, most_executions_for_a_small_case=0)
    with open_backend(options.backend) as run:
        executor = executor_for(options.backend, run, options.for_run)
        result, cases = fuzz_serving(
            scenario, budget, executor, options.against, options.on_progress, workers
        )
    return result, list(cases)


def _search_engine(
    scenario: Scenario, options: FuzzOptions
) -> tuple[FuzzResult, list[AnyScenario]]:
    if options.against:
        raise InputError("--against compares patches; compare source trees with --against-path")
    with open_workers(options.jobs, options.cluster) as workers:
        result, cases = search_engine(
            options.backend,
            scenario,
            options.for_run,
            options.engine.against_path,
            options.budget,
            workers,
            options.cluster is not None,
            options.on_progress,
        )
    return result, list(cases)


def _search_protocol(
    scenario: ProtocolScenario, options: FuzzOptions, workers: Workers | None
) -> tuple[FuzzResult, list[AnyScenario]]:
    if options.against or options.keep_going or options.backend != "sim" or options.transport:
        raise InputError(
            "--against, --keep-going, --backend and --transport are for serving scenarios; "
            "search a flag protocol without them, then replay its counterexample with `run`"
        )
    started_s, started_cpu_s, budget = time.monotonic(), time.process_time(), options.budget
    if workers:
        found = fuzz_protocol_on(workers, scenario, budget, options.on_progress)
    else:
        found = fuzz_protocol(
            scenario,
            seconds=budget.seconds,
            examples=budget.examples,
            on_progress=options.on_progress,
        )
    result = FuzzResult(
        verdict=found.verdict,
        finding=found.finding,
        executions=found.executions,
        seconds=time.monotonic() - started_s,
        not_exercised=found.not_exercised,
        interrupted=found.interrupted,
        bounds=found.bounds,
    )
    if not found.finding or not found.counterexample:
        return result, []
    bug = FoundBug(
        finding=found.finding,
        requests=0,
        faults=len(found.counterexample.delays),
        hits=1,
        first_execution=found.executions,
        first_cpu_seconds=time.process_time() - started_cpu_s,
    )
    result.findings = [bug]
    return result, [found.counterexample]
