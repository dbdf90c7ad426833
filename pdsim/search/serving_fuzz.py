"""`pdsim fuzz` for a serving scenario: search, compare with a base, and replay what was found."""

import time
from collections.abc import Callable
from dataclasses import replace as replace_field

from msgspec.structs import replace

from pdsim.core.problems import BadKey
from pdsim.core.result import RunOptions
from pdsim.patches.load import load_parts
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.coverage import PatchLines
from pdsim.search.execution import Execution, Executor, execute
from pdsim.search.explore import Budget, Case, Exploration, Explorer
from pdsim.search.parallel import ParallelExplorer
from pdsim.search.results import FoundBug, FuzzResult, Status
from pdsim.search.shrink import is_same_bug
from pdsim.search.unexercised import unexercised
from pdsim.sim.run import run
from pdsim.workers.base import Workers
from pdsim.workloads import open_workload

OnProgress = Callable[[int, int | None], None]


def fuzz_serving(
    scenario: Scenario,
    budget: Budget,
    executor: Executor = execute,
    against: Scenario | None = None,
    on_progress: OnProgress | None = None,
    workers: Workers | None = None,
) -> tuple[FuzzResult, list[Scenario]]:
    """The result, and a counterexample for each of its findings."""
    started_s = time.monotonic()
    resolve(scenario)
    load_parts(scenario)
    lines_not_run = None
    cases: list[tuple[Case, Status | None]]
    if against is None:
        found = _explorer(scenario, budget, executor, on_progress, workers).run()
        cases = [(case, None) for case in found.cases.values()]
    else:
        found, cases, lines_not_run = _compare(
            scenario, against, budget, executor, on_progress, workers
        )
    order = (None, "new", "already there", "fixed")
    cases.sort(key=lambda each: (order.index(each[1]), each[0].finding.verdict == "inconclusive"))
    bugs = [_replayed(case, status, executor) for case, status in cases]
    first = next((bug.finding for bug in bugs if bug.status in (None, "new")), None)
    not_exercised = unexercised(scenario, found.pieces_run)
    is_open = found.was_interrupted or not_exercised
    result = FuzzResult(
        verdict=first.verdict if first else "inconclusive" if is_open else "ok",
        finding=first,
        executions=found.executions,
        seconds=time.monotonic() - started_s,
        findings=bugs,
        shrink_executions=found.shrink_executions,
        events_per_execution=found.events / max(1, found.executions),
        cut_off=found.cut_off,
        reached={
            state: found.reached[state] for state in found.rare_states if found.reached[state]
        },
        not_reached=[state for state in found.rare_states if not found.reached[state]],
        not_exercised=not_exercised,
        lines_not_run=lines_not_run,
        interrupted=found.was_interrupted,
    )
    return result, [case.scenario for case, _ in cases]


def _compare(
    scenario: Scenario,
    against: Scenario,
    budget: Budget,
    executor: Executor,
    on_progress: OnProgress | None,
    workers: Workers | None,
) -> tuple[Exploration, list[tuple[Case, Status | None]], list[str]]:
    """Both schedulers get the same search, on the scenario's topology, and half the time each."""
    base = _with_scheduler(scenario, against)
    lines = PatchLines.beyond(scenario, base)

    def watched(candidate: Scenario, with_tokens: bool) -> Execution:
        with lines.watching():
            return executor(candidate, with_tokens)

    def fails_too(case: Case, other: Scenario) -> bool:
        try:
            finding = executor(_with_scheduler(case.scenario, other), True).finding
        except BadKey:  # it needs a point or a message that only the patch has
            return False
        return bool(
            finding and (is_same_bug(finding, case.finding) or is_same_bug(case.finding, finding))
        )

    seconds = budget.seconds and budget.seconds / 2
    budget = replace_field(budget, seconds=seconds, keep_going=True)
    if workers:
        explorer = ParallelExplorer(scenario, budget, workers, on_progress, lines_beyond=base)
        found, lines_not_run = explorer.run(), explorer.lines_not_run
    else:
        found = Explorer(scenario, budget, watched, on_progress).run()
        lines_not_run = lines.not_run()
    before = Exploration()
    if not found.was_interrupted:
        before = _explorer(
            base, replace_field(budget, tried_first=()), executor, None, workers
        ).run()
    found.was_interrupted |= before.was_interrupted
    cases: list[tuple[Case, Status | None]] = [
        (case, "already there" if fails_too(case, base) else "new") for case in found.cases.values()
    ]
    still_there = {case.finding.mechanism for case, status in cases if status == "already there"}
    for mechanism, case in before.cases.items():
        if mechanism not in still_there:
            cases.append((case, "already there" if fails_too(case, scenario) else "fixed"))
    return found, cases, lines_not_run


def _explorer(
    scenario: Scenario,
    budget: Budget,
    executor: Executor,
    on_progress: OnProgress | None,
    workers: Workers | None,
) -> Explorer:
    if workers:
        return ParallelExplorer(scenario, budget, workers, on_progress)
    return Explorer(scenario, budget, executor, on_progress)


def _with_scheduler(scenario: Scenario, of: Scenario) -> Scenario:
    return replace(scenario, scheduler=of.scheduler, patches=of.patches)


def _replayed(case: Case, status: Status | None, executor: Executor) -> FoundBug:
    """The finding and the digest are those that `pdsim run` will show."""
    finding, digest = case.finding, None
    if executor is execute and finding.verdict != "inconclusive":
        replay = run(resolve(case.scenario), open_workload(case.scenario), RunOptions()).result
        if replay.finding:
            finding, digest = replay.finding, replay.digest
        else:
            finding.details.append(
                "it did not replay: a patch reads a clock, or state of its own that outlasts a run"
            )
    return replace(found_bug(case), finding=finding, digest=digest, status=status)


def found_bug(case: Case) -> FoundBug:
    return FoundBug(
        finding=case.finding,
        requests=len(case.scenario.workload.script or ()),
        faults=len(case.scenario.faults),
        hits=case.hits,
        first_execution=case.executions,
        first_cpu_seconds=case.cpu_seconds,
    )
