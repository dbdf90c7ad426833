"""What a search may spend, and what it has found so far."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pdsim.core.findings import Finding
from pdsim.scenario.schema import Scenario
from pdsim.search.corpus import Feature
from pdsim.search.execution import Execution

# Without a limit, a search goes on until the later half of its executions has shown less than
# this share of all that it has seen.
_DRY_SHARE = 0.1
_FEWEST_EXECUTIONS, _MOST_EXECUTIONS = 3000, 30_000


@dataclass
class Case:
    """The smallest scenario found so far for one mechanism."""

    scenario: Scenario
    finding: Finding
    executions: int  # when it was first found
    cpu_seconds: float
    hits: int = 1


@dataclass
class Exploration:
    executions: int = 0  # shrinking left out
    shrink_executions: int = 0
    events: int = 0
    cut_off: int = 0
    reached: Counter[str] = field(default_factory=Counter)  # executions that reached each point
    rare_states: tuple[str, ...] = ()  # those of the engine's life cycle
    pieces_run: set[str] = field(default_factory=set)  # of patches
    features: dict[Feature, int] = field(default_factory=dict)  # the execution that first had each
    cases: dict[str, Case] = field(default_factory=dict)  # by mechanism
    was_interrupted: bool = False

    def count(self, execution: Execution) -> None:
        self.executions += 1
        self.events += len(execution.events)
        self._add_rare_states(execution.deployment.life_cycle.rare_states)
        self.reached.update(execution.visits.keys())
        self.pieces_run |= execution.pieces_run

    def _add_rare_states(self, states: tuple[str, ...]) -> None:
        """Ranges may draw several life cycles."""
        if states != self.rare_states:
            self.rare_states = tuple(sorted({*self.rare_states, *states}))

    def discover(self, features: Iterable[Feature]) -> None:
        for feature in features:
            self.features.setdefault(feature, self.executions)

    def merge(self, other: "Exploration") -> None:
        """A worker's executions, without its findings."""
        self.executions += other.executions
        self.events += other.events
        self._add_rare_states(other.rare_states)
        self.reached += other.reached
        self.pieces_run |= other.pieces_run
        self.discover(other.features)

    def has_run_dry(self) -> bool:
        if not _FEWEST_EXECUTIONS <= self.executions < _MOST_EXECUTIONS:
            return self.executions >= _MOST_EXECUTIONS
        firsts = list(self.features.values())
        return len(firsts) - bisect_left(firsts, self.executions // 2) <= _DRY_SHARE * len(firsts)


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    examples: int | None = None
    keep_going: bool = False
    shrinks: bool = True
    most_shrink_executions: int = 600
    most_executions_for_a_small_case: int = 4000
    ends_when_dry: bool = False
    tried_first: Sequence[Scenario] = ()
    # Told of a case as soon as it is found, and again once it is shrunk. None then means that it
    # has turned out to be one that was known.
    on_case: Callable[[Case, Case | None], None] = lambda found, smaller: None
