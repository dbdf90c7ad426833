"""The search loop: run a plan, then disturb its runs one move at a time."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from copy import copy
from itertools import chain, islice
from random import Random

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding
from pdsim.core.problems import BadKey
from pdsim.judge.judge import CUT_OFF
from pdsim.scenario.engine_profile import EngineProfile
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search import profiles, sweeps
from pdsim.search.corpus import Corpus
from pdsim.search.execution import Execution, Executor, execute
from pdsim.search.exploration import Budget as Budget
from pdsim.search.exploration import Case as Case
from pdsim.search.exploration import Exploration as Exploration
from pdsim.search.keys import with_keys
from pdsim.search.moves import Mover, allowed_kinds
from pdsim.search.ordeals import ordeals
from pdsim.search.plans import Plan, draw_plans
from pdsim.search.recovery import broken, hindered
from pdsim.search.shrink import Shrinker, is_same_bug

_MOVES_PER_PLAN = 2
_MOVES_PER_UNUSUAL_PLAN = 6
_MOVES_FROM_CORPUS = 3
_UNUSUAL_SHARE = 0.2  # of the plans
_PLANS_PER_SWEEP = 30
_PLANS_PER_BREAKAGE = 3
_PLANS_PER_ORPHAN = 4
_TOKENS_EVERY = 8  # executions
_MOST_INVALID_PLANS = 2000
_MOST_OWN_REQUESTS = 64
_SMALL_REQUESTS, _SMALL_FAULTS = 4, 3


class Explorer:
    def __init__(
        self,
        base: Scenario,
        budget: Budget,
        executor: Executor = execute,
        on_progress: Callable[[int, int | None], None] | None = None,
        profile: EngineProfile | None = None,
    ) -> None:
        self._replays = profile is None  # an outside engine always computes tokens
        self._profile = profile = profile or profiles.named_by(base)
        if profile:
            base, executor = profiles.narrowed(base, profile), profiles.screened(executor, profile)
        self.found = Exploration()
        self._base = base
        self._budget = budget
        self._execute = executor
        self._on_progress = on_progress
        self._kinds = allowed_kinds(base.fuzz)
        self._corpus = Corpus()
        self._plans = 0
        self._plans_reaching: Counter[str] = Counter()
        self._tried: Counter[Hashable] = Counter()
        self._known: dict[str, Case] = {}  # by mechanism before shrinking
        self._started_s, self._started_cpu_s = time.monotonic(), time.process_time()

    def run(self) -> Exploration:
        """Ctrl-C ends it early, and keeps what it has, a half-shrunk case too."""
        try:
            for execution in self.executions():
                if execution.finding:
                    self._on_finding(execution, execution.finding)
                if self._is_spent():
                    break
        except KeyboardInterrupt:
            self.found.was_interrupted = True
        return self.found

    def executions(self) -> Iterator[Execution]:
        base, invalid = self._base, 0
        yield from map(self._run, filter(self._can_run, self._budget.tried_first))
        if 0 < len(base.workload.script or ()) <= _MOST_OWN_REQUESTS and self._can_run(base):
            yield self._run(replace(base, fuzz=FuzzKeys()))
        for plan in draw_plans(base, self._kinds, base.seed):
            try:
                if self._profile:
                    plan = profiles.fitted(plan, base, self._profile)
                resolve(plan.scenario)
            except InputError as error:
                # Ranges may combine into a layout that cannot be.
                invalid += 1
                if invalid > _MOST_INVALID_PLANS:
                    raise BadKey(("fuzz", "ranges"), f"no combination can run: {error}") from None
                continue
            invalid = 0
            yield from self._disturb(plan)

    def _disturb(self, plan: Plan) -> Iterator[Execution]:
        """A few moves on from the plan's own run, then a few from the rarest runs of any plan."""
        yield (first := self._run(plan.scenario))
        random = Random(f"{self._base.seed}/{plan.seed}")
        keys, corpus = self._base.fuzz, self._corpus
        parents = [] if first.finding else [first]
        is_unusual = self._is_unusual(first)
        moves = _MOVES_PER_UNUSUAL_PLAN if is_unusual else _MOVES_PER_PLAN
        if parents:
            self._learn_from(first)
            if self._profile and "abort" in self._kinds and keys.max_faults:
                yield from map(self._run, sweeps.abort_sweep(first, random))
            swept = self._sweeps(first, is_unusual, random)
            if not self._replays:
                swept = chain(ordeals(first, self._kinds, keys, self._tried, random), swept)
            yield from self._run_each(swept)
            if self._replays and keys.max_faults > 1 and self._plans % _PLANS_PER_BREAKAGE == 0:
                for run in self._run_each(broken(first, self._kinds, self._tried, random)):
                    yield run
                    yield from self._run_each(hindered(run, self._kinds, self._tried, random))
        for _ in range(moves if parents else 0):
            parent = parents[-1] if random.random() < 0.5 else random.choice(parents)
            yield (child := self._run(self._move(parent, random, plan.fault_kinds)))
            self._learn_from(child)
            # With one event more, the fault's own, the move changed nothing.
            if not child.finding and len(child.events) != len(parent.events) + 1:
                parents.append(child)
        for _ in range(_MOVES_FROM_CORPUS if corpus else 0):
            yield (child := self._run(self._move(corpus.pick(random), random, self._kinds)))
            self._learn_from(child)

    def _sweeps(self, first: Execution, is_unusual: bool, random: Random) -> Iterator[Scenario]:
        keys, queues = self._base.fuzz, first.deployment.life_cycle.queues
        is_short_of_memory = any(
            each.is_retraction and each.name in first.visits for each in queues
        )
        # An outside engine has too few executions to spare for some of these.
        if is_short_of_memory and self._replays:
            yield from sweeps.crowd(first, keys)
        if not keys.max_faults:
            return
        if (is_unusual or is_short_of_memory) and "delay_write" in self._kinds:
            yield from sweeps.stragglers(first)
        quota = 2 + self._plans // _PLANS_PER_SWEEP
        yield from sweeps.queue_sweep(first, self._kinds, self._tried, quota)
        if not self._replays:
            return
        yield from sweeps.rare_point_sweep(first, self._kinds, keys, self._tried, quota)
        if "delay_write" in self._kinds:
            yield from sweeps.stale_slot(first)
            has_room = min(keys.max_faults, keys.max_requests) > 1 and "abort" in self._kinds
            if has_room and self._plans % _PLANS_PER_ORPHAN == 0:
                yield from sweeps.orphaned_transfer(first, random)

    def _run_each(self, scenarios: Iterator[Scenario]) -> Iterator[Execution]:
        for execution in map(self._run, filter(self._can_run, scenarios)):
            yield execution
            self._learn_from(execution)

    def _learn_from(self, execution: Execution) -> None:
        if not execution.finding:
            self.found.discover(self._corpus.add(execution))

    def _is_unusual(self, undisturbed: Execution) -> bool:
        """Whether, with no fault yet, it reached a point that few plans do."""
        self._plans += 1
        self._plans_reaching.update(undisturbed.visits.keys())
        fewest = min(map(self._plans_reaching.__getitem__, undisturbed.visits), default=0)
        return fewest <= _UNUSUAL_SHARE * self._plans

    def _move(self, parent: Execution, random: Random, kinds: tuple[str, ...]) -> Scenario:
        while True:
            if self._can_run(
                moved := Mover(parent, random, self._tried).move(kinds, self._base.fuzz)
            ):
                return moved

    def _can_run(self, scenario: Scenario) -> bool:
        try:
            resolve(scenario)
        except InputError:
            return False
        return not self._profile or profiles.can_run(scenario, self._profile)

    def _run(self, scenario: Scenario) -> Execution:
        found = self.found
        with_tokens = found.executions % _TOKENS_EVERY == 0
        execution = self._execute(scenario, with_tokens)
        if self._replays and (finding := execution.finding) and not with_tokens:
            try:
                execution = self._execute(scenario, True)  # as `pdsim run` will replay it
            except KeyboardInterrupt:
                case = Case(scenario, finding, found.executions + 1, self._cpu_s())
                found.cases.setdefault(finding.mechanism, case)
                raise
        found.count(execution)
        if self._on_progress:
            self._on_progress(found.executions, self._budget.examples)
        return execution

    def _on_finding(self, execution: Execution, finding: Finding) -> None:
        found = self.found
        found.cut_off += finding.mechanism == CUT_OFF
        if known := self._known.get(finding.mechanism):
            known.hits += 1
            return
        case = Case(execution.scenario, finding, found.executions, self._cpu_s())
        self._budget.on_case(unshrunk := copy(case), unshrunk)
        try:
            if self._budget.shrinks and finding.verdict != "inconclusive":
                self._shrink(execution, case)
                self._find_smaller(case)
        finally:
            known = found.cases.setdefault(case.finding.mechanism, case)
            known.hits += known is not case
            self._known[finding.mechanism] = self._known[case.finding.mechanism] = known
            self._budget.on_case(unshrunk, case if known is case else None)

    def _shrink(self, failing: Execution, case: Case) -> None:
        shrinker = Shrinker(failing, self._base, self._execute)
        try:
            shrinker.run(self._budget.most_shrink_executions)
        finally:
            case.scenario, case.finding = shrinker.scenario, shrinker.finding
            self.found.shrink_executions += shrinker.executions

    def _find_smaller(self, case: Case) -> None:
        """Shrinking sticks where each request props up the timing, so look for other ways in."""
        left = self._budget.most_executions_for_a_small_case
        while left and not _is_small(case.scenario):
            # A search stays near what it has found, so each try has a seed of its own.
            afresh = {"seed": self._base.seed + left, "workload.script": ()}
            base = with_keys(self._base, afresh)
            search = Explorer(base, Budget(), self._execute, profile=self._profile)
            for execution in islice(search.executions(), left):
                left, self.found.shrink_executions = left - 1, self.found.shrink_executions + 1
                if execution.finding and is_same_bug(case.finding, execution.finding):
                    other = Case(execution.scenario, execution.finding, 0, 0)
                    self._shrink(execution, other)
                    is_alike = other.finding.mechanism == case.finding.mechanism
                    if is_alike and _size(other.scenario) < _size(case.scenario):
                        case.scenario, case.finding = other.scenario, other.finding
                    break

    def _cpu_s(self) -> float:
        return time.process_time() - self._started_cpu_s

    def _is_spent(self) -> bool:
        budget, found = self._budget, self.found
        has_finding = any(case.finding.verdict != "inconclusive" for case in found.cases.values())
        return (
            (has_finding and not budget.keep_going)
            or (budget.ends_when_dry and found.has_run_dry())
            or (budget.examples is not None and found.executions >= budget.examples)
            or (budget.seconds is not None and time.monotonic() - self._started_s >= budget.seconds)
        )


def _size(scenario: Scenario) -> tuple[int, int]:
    return len(scenario.workload.script or ()), len(scenario.faults)


def _is_small(scenario: Scenario) -> bool:
    requests, faults = _size(scenario)
    return requests <= _SMALL_REQUESTS and faults <= _SMALL_FAULTS
