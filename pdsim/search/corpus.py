"""Remembers the runs that did something unusual, so that the search can go on from there."""

from collections import Counter, defaultdict
from random import Random

from pdsim.core import events
from pdsim.search.execution import Execution

Feature = tuple[object, ...]

_EVENTS_PER_FAULT = 60  # fewer faults leave room for more, and fewer events run faster
_STEPS = {
    events.Moved,
    events.WriteStarted,
    events.WriteEnded,
    events.ReadStarted,
    events.ReadEnded,
    events.Reached,
    events.TimedOut,
    events.AbortSeen,
}


class Corpus:
    def __init__(self) -> None:
        self._counts: Counter[Feature] = Counter()
        self._holders: dict[Feature, Execution] = {}  # the smallest run with each feature

    def add(self, execution: Execution) -> list[Feature]:
        """Gives the features that no run had before."""
        features, holders = features_of(execution), self._holders
        new = [feature for feature in features if feature not in holders]
        self._counts.update(features)
        size = _size(execution)
        for feature in features:
            if feature not in holders or size <= _size(holders[feature]):
                holders[feature] = execution
        return new

    def pick(self, random: Random) -> Execution:
        """The rarer the feature, the likelier. Being picked counts as being seen."""
        weights = [count**-1.5 for count in self._counts.values()]
        [feature] = random.choices(list(self._counts), weights)
        self._counts[feature] += 1
        return self._holders[feature]

    def __bool__(self) -> bool:
        return bool(self._counts)


def features_of(execution: Execution) -> list[Feature]:
    """Each step of a request, with where its two halves stood and what was still being written."""
    life_cycle = execution.deployment.life_cycle
    rare_states, final_queues = frozenset(life_cycle.rare_states), life_cycle.final_queues
    features: dict[Feature, None] = {}
    queues: dict[tuple[int, str], str] = {}
    writes: defaultdict[int, int] = defaultdict(int)
    abandoned: set[int] = set()  # forgotten by a rank, with a write still out
    for _, _, event in execution.events:
        step: object
        if type(event) not in _STEPS:
            continue
        if type(event) is events.Moved:
            step = event.queue
        elif isinstance(event, events.WriteStarted):
            writes[event.rid] += 1
            continue
        elif isinstance(event, events.WriteEnded):
            writes[event.rid] -= 1
            step = event.part, event.ok
        elif type(event) is events.Reached:
            step = event.point
        elif type(event) is events.TimedOut:
            step = event.timer
        else:
            assert type(event) is events.AbortSeen
            step = "abort"
        rid = event.rid
        halves = queues.get((rid, "p")), queues.get((rid, "d"))
        features[step, halves, writes[rid] > 0, bool(abandoned)] = None
        if type(event) is events.Moved:
            queues[rid, event.queue[0]] = event.queue
            if not rare_states.isdisjoint(queues.values()):
                # What else its side has in hand matters once some request is off the usual path.
                side = {each for (_, role), each in queues.items() if role == event.queue[0]}
                if not rare_states.isdisjoint(side):
                    features[tuple(sorted(side.difference(final_queues)))] = None
            if event.queue in final_queues and writes[rid]:
                abandoned.add(rid)
        elif not writes[rid]:
            abandoned.discard(rid)
    rare = [point for point in execution.visits if point in rare_states]
    kinds = [type(fault).__name__ for fault in execution.scenario.faults]
    return [*features, *dict.fromkeys((one, other) for one in rare for other in rare + kinds)]


def _size(execution: Execution) -> int:
    return len(execution.events) + _EVENTS_PER_FAULT * len(execution.scenario.faults)
