"""Chooses what to run next: new plans, or a move from a run that reached something rare."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from random import Random

from pdsim.core.errors import InputError
from pdsim.scenario.engine_profile import EngineProfile
from pdsim.scenario.schema import Scenario
from pdsim.search import profiles
from pdsim.search.execution import Execution
from pdsim.search.exploration import Budget
from pdsim.search.explore import Explorer
from pdsim.search.gate.bold_moves import BoldMover
from pdsim.search.gate.changes import Changes
from pdsim.search.gate.trees import Trees, Trial
from pdsim.search.keys import checked_ranges, get_key, with_keys

_DIFFERS, _ANY_PLAN = "the two trees differ", "a plan without faults"
_PARENTS_KEPT = 12  # for each target
_COMMON_SHARE = 0.75  # a line that runs this often needs no steering
_STEERED_SHARE, _CHANGE_SHARE, _FEATURE_SHARE = 0.6, 0.75, 0.3
_EXECUTIONS_BEFORE_FEATURES = 120
# A long search tries the features even if no change calls for them, for a third of its plans.
_EXECUTIONS_BEFORE_ANY_FEATURE, _ANY_FEATURE_SHARE = 400, 0.04
_EXECUTIONS_IN_A_TURN = 12
_MOST_TRIES = 20


class Steering:
    def __init__(
        self, base: Scenario, trees: Trees, changes: Changes, tried_first: Sequence[Scenario]
    ) -> None:
        self.features_used: set[str] = set()
        self._base, self._trees = base, trees
        self._profile: EngineProfile = trees.branch.profile
        self._random, narrowed = (
            Random(f"{base.seed}/steering"),
            profiles.narrowed(base, self._profile),
        )
        self._mover = BoldMover(narrowed.fuzz, checked_ranges(narrowed), self._random)
        self._unreached = changes.called | changes.governed
        self._seen: Counter[Hashable] = Counter()
        self._picked: Counter[Hashable] = Counter()
        self._parents: dict[Hashable, deque[Execution]] = {}
        self._executions = self._unsteered = 0
        self._latest: Trial | None = None
        self._plans = self._explore(base, tried_first)
        self._features = dict(self._usable_features())
        self._useful: list[str] = []

    def trials(self) -> Iterator[Trial]:
        untried = cycle(self._features)
        while True:
            if self._random.random() < _STEERED_SHARE and (moved := self._steer()):
                yield self._learn(self._trees.run(moved), is_steered=True)
                continue
            name = None
            if self._features and self._unsteered >= _EXECUTIONS_BEFORE_FEATURES:
                if self._unreached and self._random.random() < _FEATURE_SHARE:
                    name = next(untried)
                elif self._useful and self._random.random() < 0.5:
                    name = self._random.choice(self._useful)
                elif self._unsteered >= _EXECUTIONS_BEFORE_ANY_FEATURE:
                    name = next(untried) if self._random.random() < _ANY_FEATURE_SHARE else None
            yield from self._take_a_turn(name)

    def _take_a_turn(self, feature: str | None) -> Iterator[Trial]:
        for _ in range(_EXECUTIONS_IN_A_TURN if feature else 1):
            next(self._features[feature] if feature else self._plans)
            assert self._latest
            if feature:
                self.features_used.add(feature)
                if not self._unreached.isdisjoint(self._latest.lines):
                    self._useful.append(feature)
            yield self._learn(self._latest, is_steered=False)

    def _explore(self, base: Scenario, first: Sequence[Scenario] = ()) -> Iterator[Execution]:
        def execute(scenario: Scenario, with_tokens: bool) -> Execution:
            self._latest = self._trees.run(scenario)
            return self._latest.execution

        return Explorer(
            base, Budget(tried_first=first), execute, profile=self._profile
        ).executions()

    def _usable_features(self) -> Iterator[tuple[str, Iterator[Execution]]]:
        """What the user has set stays as it is."""
        base, default = self._base, Scenario()
        for name, keys in self._profile.features(base).items():
            ranges = base.fuzz.ranges or {}
            if all(get_key(base, k) == get_key(default, k) and k not in ranges for k in keys):
                with suppress(InputError):
                    pinned = ranges | {key: (value,) for key, value in keys.items()}
                    featured = {**keys, "fuzz.ranges": pinned, "workload.script": ()}
                    featured["seed"] = Random(f"{base.seed}/{name}").getrandbits(32)
                    yield name, self._explore(with_keys(base, featured))

    def _learn(self, trial: Trial, is_steered: bool) -> Trial:
        self._unreached -= trial.lines
        execution = trial.execution
        states = set(execution.deployment.life_cycle.rare_states).intersection(execution.visits)
        targets: list[Hashable] = [*sorted(trial.lines), *[_DIFFERS] * trial.differs]
        targets += [_ANY_PLAN] * (not execution.scenario.faults)
        targets += sorted(states)
        self._executions += 1
        self._unsteered += not is_steered
        self._seen.update(targets)
        if execution.scenario.workload.script and not execution.finding:
            for target in targets:
                parents = self._parents.setdefault(target, deque(maxlen=_PARENTS_KEPT))
                # Or a target's parents would soon all descend from one, and be full of faults.
                is_welcome = self._random.random() < 0.6 ** len(execution.scenario.faults)
                if is_welcome or len(parents) < _PARENTS_KEPT // 2:
                    parents.append(execution)
        return trial

    def _steer(self) -> Scenario | None:
        if (target := self._pick_target()) is None:
            return None
        self._picked[target] += 1
        parents = self._parents[target]  # of which one may cost as much as ten others
        [parent] = self._random.choices(parents, [1 / _work(each) for each in parents])
        for _ in range(_MOST_TRIES):
            moved = self._mover.move(parent)
            with suppress(InputError):
                if moved != parent.scenario and profiles.can_run(moved, self._profile):
                    return moved
        return None

    def _pick_target(self) -> Hashable:
        """Mostly the change, where it is seldom reached; or else a rare state, or any plan."""
        common = _COMMON_SHARE * self._executions
        states = [each for each in self._parents if isinstance(each, str) and each != _DIFFERS]
        ours = [each for each in self._parents if each not in states and self._seen[each] < common]
        targets = ours if ours and self._random.random() < _CHANGE_SHARE else states
        if targets is states and _ANY_PLAN in states and self._random.random() < 0.4:
            return _ANY_PLAN
        weights = [
            (4 if each == _DIFFERS else 1) / (1 + self._seen[each] + self._picked[each]) ** 0.5
            for each in targets
        ]
        return self._random.choices(targets, weights)[0] if targets else None


def _work(execution: Execution) -> int:
    """An estimate, since a measured time would make the search differ from run to run."""
    script = execution.scenario.workload.script or ()
    return len(execution.events) + sum(each.input_tokens for each in script)
