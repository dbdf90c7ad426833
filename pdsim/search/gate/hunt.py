"""One worker's part of the search: it runs plans, and shrinks and replays what fails."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from zlib import crc32

from pdsim.backends.engines import Engine, open_engine, source_tree, what_ran
from pdsim.core.errors import InputError
from pdsim.core.findings import Finding
from pdsim.core.result import RunOptions
from pdsim.scenario.schema import Scenario
from pdsim.search import profiles
from pdsim.search.execution import Execution
from pdsim.search.gate.changes import Changes, Line, compare
from pdsim.search.gate.steering import Steering
from pdsim.search.gate.trees import Trees, Trial
from pdsim.search.results import FoundBug, Status
from pdsim.search.shrink import Shrinker, is_same_bug

Kind = tuple[Status | None, str]  # with a mechanism

_ROUND_EXECUTIONS = 5
_MOST_REPLAYS = 3  # of one kind of finding that does not come back
_SHRINKS_OF_FIXED_BUGS = 12
# A first symptom is seldom a bug's worst, so the gate looks on for this many executions.
_EXECUTIONS_AFTER_A_NEW_BUG = 150


@dataclass(frozen=True)
class Share:
    backend: str
    scenario: Scenario
    options: RunOptions
    against_path: str | None
    changes: Changes
    seconds: float | None
    examples: int | None
    keep_going: bool
    is_remote: bool
    tried_first: Sequence[Scenario]


@dataclass
class Round:
    """What has happened since the last."""

    executions: int = 0
    runs: int = 0  # with those on the base
    cpu_seconds: float = 0  # of these runs
    shrink_executions: int = 0
    totals: Counter[str] = field(default_factory=Counter)  # events, requests, tokens and faults
    reached: Counter[str] = field(default_factory=Counter)
    lines: set[Line] = field(default_factory=set)
    hits: Counter[Kind] = field(default_factory=Counter)
    found: list[tuple[FoundBug, Scenario]] = field(default_factory=list)
    rare_states: tuple[str, ...] = ()
    features: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    version: str = ""
    transport: str = ""
    has_answer: bool = False  # so that the others may stop too


def changes_between(backend: str, branch: str, base: str) -> Changes:
    return compare(*(source_tree(backend, tree) / backend for tree in (branch, base)))


def hunt(share: Share) -> Iterator[Round]:
    name, scenario, options, changes = share.backend, share.scenario, share.options, share.changes
    trees = options.engine_path or "", share.against_path or ""
    if share.is_remote and all(trees) and changes_between(name, *trees) != changes:
        raise InputError("a worker has other trees at --engine-path and --against-path")
    with ExitStack() as stack:
        branch = stack.enter_context(
            open_engine(name, scenario, options, "search", changes.watched(False))
        )
        base = None
        if share.against_path:
            on_base = replace(options, engine_path=share.against_path)
            base = stack.enter_context(
                open_engine(name, scenario, on_base, "search", changes.watched(True))
            )
        yield from _Hunt(share, branch, base).rounds()


@dataclass(frozen=True)
class _Sighting:
    trial: Trial
    execution: int
    cpu_seconds: float

    @property
    def size(self) -> tuple[int, int]:
        scenario = self.trial.execution.scenario
        return len(scenario.faults), len(scenario.workload.script or ())


class _Hunt:
    def __init__(self, share: Share, branch: Engine, base: Engine | None) -> None:
        self._share = share
        self._round = Round(notes=[what_ran(branch), *branch.vet()])
        self._round.version, self._round.transport = branch.version, branch.transport
        for engine, is_on_base in ((branch, False), (base, True)):
            at_import = engine.lines_at_import if engine else ()
            self._round.lines.update(Line.parse(each, is_on_base) for each in at_import)
        self._trees = Trees(branch, base, share.changes)
        self._steering = Steering(share.scenario, self._trees, share.changes, share.tried_first)
        self._known: dict[Kind, Kind] = {}  # before shrinking, and after
        self._unreplayed: Counter[Kind] = Counter()
        self._old: dict[Kind, list[_Sighting]] = {}
        self._executions = 0
        self._last_execution = share.examples

    def rounds(self) -> Iterator[Round]:
        """Starting, shrinking and replaying come on top of the seconds that it is given."""
        trees, left_s = self._trees, self._share.seconds
        trials = chain(self._first_trials(), self._steering.trials())
        while self._executions != self._last_execution:
            started_s, cpu_s, runs = time.monotonic(), trees.cpu_seconds, trees.runs
            self._count(trial := next(trials))
            self._round.cpu_seconds += trees.cpu_seconds - cpu_s
            self._round.runs += trees.runs - runs
            left_s = left_s and left_s - (time.monotonic() - started_s)
            if finding := trial.failure.finding:
                self._on_finding(trial, finding)
            if left_s is not None and left_s <= 0:
                break
            if self._round.found or self._round.executions == _ROUND_EXECUTIONS:
                yield self._take_round()
        yield from self._replay_old_bugs()
        self._round.has_answer = self._last_execution != self._share.examples
        yield self._take_round()

    def _first_trials(self) -> Iterator[Trial]:
        """A branch that fails a run without faults has a bug, but only if its base passes it."""
        if base := self._trees.base:
            if finding := base.execute(base.trial).run.result.finding:
                raise InputError(
                    f"the base, {self._share.against_path}, fails a run without faults, so pdsim "
                    f"cannot tell what is new: {finding.verdict}: {finding.summary}"
                )
            yield self._trees.run(base.trial)

    def _take_round(self) -> Round:
        done, self._round = self._round, Round()
        done.features = set(self._steering.features_used)
        return done

    def _count(self, trial: Trial) -> None:
        execution, round = trial.execution, self._round
        script = execution.scenario.workload.script or ()
        self._executions += 1
        round.executions += 1
        round.lines |= trial.lines
        round.reached.update(execution.visits.keys())
        round.rare_states = execution.deployment.life_cycle.rare_states
        round.totals.update(
            events=len(execution.events),
            requests=len(script),
            tokens=sum(each.input_tokens + each.output_tokens for each in script),
            faults=len(execution.scenario.faults),
            cut_off=bool(execution.finding and execution.finding.verdict == "inconclusive"),
        )

    def _on_finding(self, trial: Trial, finding: Finding) -> None:
        kind = trial.status, finding.mechanism
        sighting = _Sighting(trial, self._executions, self._trees.cpu_seconds)
        if trial.status == "already there":
            self._round.hits[kind] += 1
            seen = [*self._old.get(kind, ()), sighting]
            self._old[kind] = sorted(seen, key=lambda each: each.size)[:_MOST_REPLAYS]
            return
        if kind not in self._known and self._unreplayed[kind] < _MOST_REPLAYS:
            self._replay(sighting)
        if kind in self._known:
            self._round.hits[self._known[kind]] += 1

    def _replay_old_bugs(self) -> Iterator[Round]:
        """Last, so that they do not delay a new one. The smallest plan stands in for shrinking."""
        for kind, sightings in self._old.items():
            for sighting in sightings:
                if kind not in self._known:
                    self._replay(sighting)
            yield self._take_round()

    def _replay(self, sighting: _Sighting) -> None:
        trial, finding = sighting.trial, sighting.trial.failure.finding
        assert finding
        kind = trial.status, finding.mechanism
        if replayed := self._smallest_replay(trial, finding):
            self._report(kind, replayed, sighting)
        else:
            self._unreplayed[kind] += 1
            self._round.notes.append(
                f"left out, since it did not come back in a fresh process: {finding.verdict}, "
                + finding.mechanism
            )

    def _smallest_replay(self, trial: Trial, finding: Finding) -> Trial | None:
        trees, logs = self._trees, self._share.options.engine_logs
        if logs and trial.status in (None, "new"):
            logs = str(Path(logs, f"{finding.verdict}-{crc32(finding.mechanism.encode()):08x}"))
        else:
            logs = None
        scenario, is_old = trial.execution.scenario, trial.status == "already there"
        for candidate in (scenario if is_old else self._shrunk(trial), scenario):
            again = trees.run(candidate, is_fresh=True, logs=logs)
            found = again.failure.finding
            # What earlier runs left behind on the base may have made a new bug look old.
            is_alike = again.status == trial.status or (again.status == "new" and is_old)
            if found and is_alike and is_same_bug(found, finding):
                return again
            if candidate is scenario:
                break
        return None

    def _shrunk(self, trial: Trial) -> Scenario:
        """A new bug must stay new: a smaller plan that the base fails too is another bug."""
        trees, profile, failure = self._trees, self._trees.branch.profile, trial.failure
        if not failure.finding or failure.finding.verdict == "inconclusive":
            return failure.scenario
        is_ours = trial.status != "fixed"

        def execute(scenario: Scenario, with_tokens: bool) -> Execution:
            smaller = trees.run(scenario, sought=failure.finding if is_ours else None)
            if smaller.status != trial.status:
                smaller.failure.finding = None
            return smaller.failure

        base = profiles.narrowed(self._share.scenario, profile)
        shrinker = Shrinker(failure, base, execute)
        shrinker.run(profile.most_shrink_executions if is_ours else _SHRINKS_OF_FIXED_BUGS)
        self._round.shrink_executions += shrinker.executions
        return shrinker.scenario

    def _report(self, kind: Kind, trial: Trial, sighting: _Sighting) -> None:
        scenario, finding = trial.failure.scenario, trial.failure.finding
        assert finding
        self._known[kind] = self._known[trial.status, finding.mechanism] = (
            trial.status,
            finding.mechanism,
        )
        bug = FoundBug(
            finding=finding,
            digest=trial.digests[trial.status == "fixed"],
            requests=len(scenario.workload.script or ()),
            faults=len(scenario.faults),
            hits=0,
            first_execution=sighting.execution,
            first_cpu_seconds=sighting.cpu_seconds,
            status=trial.status,
        )
        self._round.found.append((bug, scenario))
        is_answer = trial.status in (None, "new") and finding.verdict != "inconclusive"
        if is_answer and not self._share.keep_going:
            last = self._executions + _EXECUTIONS_AFTER_A_NEW_BUG * (trial.status == "new")
            self._last_execution = min(last, self._last_execution or last)
