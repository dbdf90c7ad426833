"""`pdsim fuzz --backend ENGINE`: shares the search out, and adds up what comes back."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace as replace_field
from random import Random

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Verdict
from pdsim.core.result import RunOptions
from pdsim.scenario.load import files_of
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.exploration import Budget, Case
from pdsim.search.gate.changes import Changes
from pdsim.search.gate.hunt import Kind, Round, Share, changes_between, hunt
from pdsim.search.results import EngineSearch, FoundBug, FuzzResult
from pdsim.workers.base import Workers

_ORDER = (None, "new", "already there", "fixed")


def search_engine(
    backend: str,
    scenario: Scenario,
    options: RunOptions,
    against_path: str | None,
    budget: Budget,
    workers: Workers,
    is_remote: bool,
    on_progress: Callable[[int, int | None], None] | None,
) -> tuple[FuzzResult, list[Scenario]]:
    """The result, and a counterexample for each of its findings."""
    started_s, changes = time.monotonic(), Changes()
    resolve(scenario)
    if against_path is not None:
        if options.engine_path is None:
            raise InputError("--against-path needs --engine-path, which names the branch")
        changes = changes_between(backend, options.engine_path, against_path)
    options = replace_field(
        options,
        engine_path=options.engine_path and os.path.abspath(options.engine_path),
        engine_logs=None if is_remote else options.engine_logs,
    )
    size = min(workers.size, budget.examples or workers.size)
    shares = [
        Share(
            backend,
            replace(scenario, seed=_seed(scenario.seed, index)),
            options,
            against_path and os.path.abspath(against_path),
            changes,
            budget.seconds,
            budget.examples and len(range(index, budget.examples, size)),
            budget.keep_going,
            is_remote,
            () if index else budget.tried_first,
        )
        for index in range(size)
    ]
    total, is_interrupted = Round(), False
    try:
        with closing(workers.stream(hunt, shares, files_of(scenario))) as rounds:
            for _, round in rounds:
                _merge(total, round)
                for bug, case in round.found:
                    if bug.status in (None, "new"):
                        early = Case(case, bug.finding, total.executions, bug.first_cpu_seconds)
                        budget.on_case(early, early)
                if on_progress:
                    on_progress(total.executions, budget.examples)
                if round.has_answer:
                    break
    except KeyboardInterrupt:
        is_interrupted = True
    found = _smallest_of_each(total)
    result = _result(total, [bug for bug, _ in found], changes, is_interrupted)
    result.seconds = time.monotonic() - started_s
    result.engine = _summary(backend, total, changes if against_path else None)
    return result, [case for _, case in found]


def _seed(seed: int, index: int) -> int:
    return Random(f"{seed}/{index}").getrandbits(32) if index else seed


def _merge(total: Round, round: Round) -> None:
    for name in ("executions", "runs", "cpu_seconds", "shrink_executions", "found", "notes"):
        setattr(total, name, getattr(total, name) + getattr(round, name))
    total.totals += round.totals
    total.reached += round.reached
    total.hits += round.hits
    total.lines |= round.lines
    total.features |= round.features
    total.rare_states = round.rare_states or total.rare_states
    total.version = total.version or round.version
    total.transport = total.transport or round.transport


def _smallest_of_each(total: Round) -> list[tuple[FoundBug, Scenario]]:
    best: dict[Kind, tuple[FoundBug, Scenario]] = {}
    for bug, case in total.found:
        kind = bug.status, bug.finding.mechanism
        bug.hits, known = total.hits[kind], best.setdefault(kind, (bug, case))[0]
        if (bug.requests, bug.faults) < (known.requests, known.faults):
            best[kind] = bug, case
    return sorted(
        best.values(),
        key=lambda each: (_ORDER.index(each[0].status), each[0].finding.verdict == "inconclusive"),
    )


def _result(
    total: Round, bugs: list[FoundBug], changes: Changes, is_interrupted: bool
) -> FuzzResult:
    first = next((bug.finding for bug in bugs if bug.status in (None, "new")), None)
    verdict: Verdict = first.verdict if first else "ok"
    if not first and (is_interrupted or not changes.were_tested_by(total.lines)):
        verdict = "inconclusive"
    return FuzzResult(
        verdict=verdict,
        finding=first,
        executions=total.executions,
        seconds=0,
        findings=bugs,
        shrink_executions=total.shrink_executions,
        events_per_execution=total.totals["events"] / max(1, total.executions),
        cut_off=total.totals["cut_off"],
        reached={
            state: total.reached[state] for state in total.rare_states if total.reached[state]
        },
        not_reached=[state for state in total.rare_states if not total.reached[state]],
        not_exercised=changes.not_run(total.lines),
        interrupted=is_interrupted,
    )


def _summary(backend: str, total: Round, changes: Changes | None) -> EngineSearch:
    changed = changes.called | changes.imported if changes else None
    executions = max(1, total.executions)
    return EngineSearch(
        name=backend,
        version=total.version,
        transport=total.transport,
        runs=total.runs,
        runs_per_cpu_second=total.runs / total.cpu_seconds if total.cpu_seconds else 0,
        mean_requests=total.totals["requests"] / executions,
        mean_tokens=total.totals["tokens"] / executions,
        mean_faults=total.totals["faults"] / executions,
        changed_statements=None if changed is None else len(changed),
        changed_statements_run=None if changed is None else len(changed & total.lines),
        features=sorted(total.features),
        notes=list(dict.fromkeys(total.notes)),
    )
