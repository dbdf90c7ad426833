"""Around every search: the failures of earlier ones, and a true result however it is stopped."""

import time
from dataclasses import replace

from pdsim.core.interrupts import Interrupts
from pdsim.scenario.load import AnyScenario
from pdsim.scenario.schema import Scenario
from pdsim.search.exploration import Case
from pdsim.search.fuzz import FuzzOptions, search
from pdsim.search.past_failures import PastFailures
from pdsim.search.results import FuzzResult
from pdsim.search.serving_fuzz import found_bug


def search_in_good_order(
    scenario: AnyScenario,
    options: FuzzOptions,
    interrupts: Interrupts,
    cases_so_far: list[Case],
    tries_past_failures: bool,
) -> tuple[FuzzResult, list[AnyScenario]]:
    started_s = time.monotonic()
    past = PastFailures(scenario, options.backend) if isinstance(scenario, Scenario) else None
    tried = list(past) if past and tries_past_failures else []
    options = replace(
        options, tried_first=tried, on_progress=interrupts.checking(options.on_progress)
    )
    try:
        result, counterexamples = search(scenario, options)
        interrupts.hold()
    except KeyboardInterrupt:  # outside the search's own loop, as when a finding was being replayed
        interrupts.hold()
        bugs = [found_bug(case) for case in cases_so_far]
        first = bugs[0].finding if bugs and not options.against else None
        result = FuzzResult(
            verdict=first.verdict if first else "inconclusive",
            finding=first,
            findings=bugs,
            executions=max((case.executions for case in cases_so_far), default=0),
            seconds=time.monotonic() - started_s,
            events_per_execution=0 if past else None,
            interrupted=True,
        )
        counterexamples = [case.scenario for case in cases_so_far]
    if interrupts.came:
        result.interrupted = True
        result.verdict = "inconclusive" if result.verdict == "ok" else result.verdict
    if past:
        _remember(past, tried, result, counterexamples)
    return result, counterexamples


def _remember(
    past: PastFailures,
    tried: list[Scenario],
    result: FuzzResult,
    counterexamples: list[AnyScenario],
) -> None:
    """One that was tried has either passed, or failed and been shrunk again."""
    for scenario in () if result.interrupted else tried[: result.executions]:
        past.remove(scenario)
    for bug, counterexample in zip(result.findings, counterexamples, strict=True):
        is_failure = bug.status in (None, "new") and bug.finding.verdict != "inconclusive"
        if is_failure and isinstance(counterexample, Scenario):
            past.add(counterexample)
