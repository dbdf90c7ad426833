"""Runs a plan on the branch, and on the base wherever that could tell them apart."""

import time
from dataclasses import dataclass

from pdsim.backends.engines import Engine
from pdsim.core.findings import Finding
from pdsim.scenario.engine_profile import EngineRun
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import Execution
from pdsim.search.gate.changes import Changes, Line
from pdsim.search.results import Status
from pdsim.search.shrink import is_same_bug


@dataclass
class Trial:
    execution: Execution  # on the branch
    on_base: Execution | None
    lines: set[Line]  # the watched ones that ran, on either
    differs: bool
    digests: tuple[str, str | None]
    status: Status | None = None

    @property
    def failure(self) -> Execution:
        return self.on_base if self.on_base and self.status == "fixed" else self.execution


class Trees:
    def __init__(self, branch: Engine, base: Engine | None, changes: Changes) -> None:
        self.branch, self.base = branch, base
        self.runs = 0  # on either
        self._changes = changes
        self._engine_cpu_s, self._started_cpu_s = 0.0, time.process_time()
        self._base_failures: set[str] = set()

    @property
    def cpu_seconds(self) -> float:
        return self._engine_cpu_s + time.process_time() - self._started_cpu_s

    def run(
        self,
        scenario: Scenario,
        is_fresh: bool = False,
        logs: str | None = None,
        sought: Finding | None = None,
    ) -> Trial:
        """With `sought`, the base runs only if the branch shows that bug."""
        ours = self._run_on(self.branch, scenario, is_fresh, logs)
        execution, digest = _execution(ours), ours.run.result.digest
        lines = {Line.parse(each, False) for each in ours.lines}
        may_differ = lines or execution.finding or self._changes.differs_unseen or is_fresh
        if sought:
            may_differ = bool(execution.finding and is_same_bug(execution.finding, sought))
        if self.base is None or not may_differ:
            return Trial(execution, None, lines, False, (digest, None))
        theirs = self._run_on(self.base, scenario, is_fresh, None)
        lines.update(Line.parse(each, True) for each in theirs.lines)
        on_base, base_digest = _execution(theirs), theirs.run.result.digest
        status = self._status(execution.finding, on_base.finding)
        differs = digest != base_digest
        return Trial(execution, on_base, lines, differs, (digest, base_digest), status)

    def _run_on(
        self, engine: Engine, scenario: Scenario, is_fresh: bool, logs: str | None
    ) -> EngineRun:
        outcome = engine.execute(scenario, is_fresh, logs)
        self.runs += 1
        self._engine_cpu_s += outcome.cpu_seconds
        return outcome

    def _status(self, ours: Finding | None, theirs: Finding | None) -> Status | None:
        """Only the same plan tells a new bug from an old one that looks the same."""
        if theirs:
            self._base_failures.add(theirs.mechanism)
        if not ours:
            return "fixed" if theirs and theirs.verdict != "inconclusive" else None
        if not theirs:
            return "new"
        # A run ends at its first finding, so mending one bug may uncover an old one behind it.
        is_old = ours.mechanism in self._base_failures
        is_alike = is_same_bug(ours, theirs) or is_same_bug(theirs, ours)
        return "already there" if is_old or is_alike else "new"


def _execution(outcome: EngineRun) -> Execution:
    return Execution(outcome.deployment, outcome.run.result.finding, outcome.events)
