"""A first pass for protocols with too many actors to interleave: one run, and then its races."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from pdsim.protocols.evidence import stopped_badly
from pdsim.protocols.machine import Machine
from pdsim.protocols.model import Model
from pdsim.search.exhaustive.forced import run_in_order
from pdsim.search.exhaustive.races import Race, Races
from pdsim.search.exhaustive.search import OnProgress

_MOST_STEPS = 50_000  # for all the runs that follow up races
_TRIES_PER_RACE = 6  # of races between the same two lines


@dataclass
class Survey:
    """With no races and no failure, every order ends as `first` did."""

    first: Machine
    steps: int = 0
    failed: Machine | None = None
    forced: tuple[Race, ...] = ()  # the races that it settled the other way
    races: list[str] = field(default_factory=list)
    is_approximate: bool = False


def survey(model: Model, on_progress: OnProgress | None = None) -> Survey:
    found = Survey(run_in_order(model, ()))
    runs = [(found.first, tuple[Race, ...]())]
    if not stopped_badly(found.first):
        races = Races(found.first)
        found.races = list(dict.fromkeys(race.what for race in races.found))
        found.is_approximate = races.is_approximate
    for machine, forced in chain(runs, _other_runs(model, races.found) if found.races else ()):
        found.steps += sum(map(len, machine.taken))
        if on_progress:
            on_progress(found.steps, None)
        if stopped_badly(machine):
            found.failed, found.forced = machine, forced
        if found.failed or found.steps > _MOST_STEPS:
            break
    return found


def _other_runs(model: Model, races: list[Race]) -> Iterator[tuple[Machine, tuple[Race, ...]]]:
    """Settles each race the other way, and then each new race that those runs have."""
    tries: Counter[str] = Counter()
    untried = deque[tuple[Race, ...]]((race,) for race in _spread(races, tries))
    while untried:
        forced = untried.popleft()
        machine = run_in_order(model, tuple(pair for race in forced for pair in race.order))
        yield machine, forced
        untried += [(*forced, race) for race in _spread(Races(machine).found, tries)]


def _spread(races: list[Race], tries: Counter[str]) -> list[Race]:
    """A few of each kind, from all through the run, with one of every kind first."""
    kinds: dict[str, list[Race]] = {}
    for race in dict.fromkeys(races):
        kinds.setdefault(race.what, []).append(race)
    chosen: list[tuple[int, Race]] = []
    for what, alike in kinds.items():
        tries[what] += 1
        if tries[what] <= 2:
            chosen += enumerate(alike[:: -(-len(alike) // _TRIES_PER_RACE)])
    return [race for _, race in sorted(chosen, key=lambda each: each[0])]
