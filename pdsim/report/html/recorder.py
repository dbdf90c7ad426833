"""Queue lengths and KV use over time, in a fixed number of intervals however long the run."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from pdsim.core import events
from pdsim.core.events import CACHE, Event
from pdsim.core.pages import page_count
from pdsim.scenario.deployment import Deployment

MAX_INTERVALS = 256
_MAX_FAULTS = 64
_MAX_QUEUES = 24  # a patch may name any number


class Level:
    """A count that goes up and down. `weighted` lets its integral be read off at any time."""

    __slots__ = ("integrals", "value", "weighted")

    def __init__(self, intervals: int) -> None:
        self.value = self.weighted = 0
        self.integrals = [0] * intervals  # up to the end of each closed interval


class Recorder:
    """An observer. It follows each attention group's leader, which the other ranks mirror.

    Levels are named by queue, or `prefill.pages`, `prefill.cache` and `decode.pages`.
    """

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.faults: dict[int, int] = {}  # when each first acted
        self.end_ns = self.changed_ns = 0
        self.last_event_ns = 0  # of those that change no level, such as a timer's end
        self._interval_ns = self._next_ns = 1000
        self._closed = 0
        self._levels: dict[str, Level] = {}
        self._roles = {place.node: place.role for place in deployment.places if place.is_leader}
        self._queues: defaultdict[int, dict[int, str]] = defaultdict(dict)  # by node and rid
        self._pages: Counter[tuple[int, str]] = Counter()  # by node, and `pages` or `cache`
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            events.Moved: self._on_moved,
            events.Acquired: self._on_pages,
            events.Released: self._on_pages,
            events.Cached: self._on_cached,
            events.PoolReset: self._on_pool_reset,
            events.FaultStarted: self._on_fault,
            events.ReplicaKilled: self._on_killed,
            events.Submitted: lambda node, event: None,
            events.Resolved: lambda node, event: None,
        }

    def __call__(self, at_ns: int, node: int, event: Event) -> None:
        if handler := self._handlers.get(type(event)):
            # Real processes' events are only roughly in order of time.
            if at_ns > self.end_ns:
                self.extend(at_ns)
                self.changed_ns = at_ns
            handler(node, event)
        elif at_ns > self.last_event_ns:
            self.last_event_ns = at_ns

    def extend(self, end_ns: int) -> None:
        """Every level stays as it is until then."""
        self.end_ns = max(self.end_ns, end_ns)
        while end_ns > self._next_ns:
            self._close_interval()

    def edges_ns(self) -> list[int]:
        return [*range(0, self._next_ns, self._interval_ns), max(1, self.end_ns)]

    def means(self) -> dict[str, list[float]]:
        """Each level's mean over time, between each two edges."""
        edges = self.edges_ns()
        lengths = [end - start for start, end in pairwise(edges)]
        means = {}
        for name, level in self._levels.items():
            integrals = [0, *level.integrals, level.value * edges[-1] - level.weighted]
            areas = [end - start for start, end in pairwise(integrals)]
            means[name] = [area / length for area, length in zip(areas, lengths, strict=True)]
        return means

    def _close_interval(self) -> None:
        for level in self._levels.values():
            level.integrals.append(level.value * self._next_ns - level.weighted)
        self._closed += 1
        if self._closed == MAX_INTERVALS:
            for level in self._levels.values():
                del level.integrals[::2]
            self._closed, self._interval_ns = self._closed // 2, self._interval_ns * 2
        self._next_ns += self._interval_ns

    def _add(self, name: str, change: int) -> None:
        level = self._levels.get(name)
        if level is None:
            if len(self._levels) >= _MAX_QUEUES:
                return
            level = self._levels[name] = Level(self._closed)
        level.value += change
        level.weighted += change * self.end_ns

    def _add_pages(self, node: int, kind: str, change: int) -> None:
        if role := self._roles.get(node):
            self._pages[node, kind] += change
            self._add(f"{role}.{kind}", change)

    def _on_moved(self, node: int, event: events.Moved) -> None:
        if node in self._roles:
            queues = self._queues[node]
            if previous := queues.pop(event.rid, None):
                self._add(previous, -1)
            if event.queue not in self.deployment.life_cycle.final_queues:
                queues[event.rid] = event.queue
                self._add(event.queue, 1)

    def _on_pages(self, node: int, event: events.Acquired | events.Released) -> None:
        if event.pool == "pages":
            count = page_count(event.runs) * (1 if isinstance(event, events.Acquired) else -1)
            self._add_pages(node, "cache" if event.owner == CACHE else "pages", count)

    def _on_cached(self, node: int, event: events.Cached) -> None:
        self._add_pages(node, "pages", -page_count(event.runs))
        self._add_pages(node, "cache", page_count(event.runs))

    def _on_pool_reset(self, node: int, event: events.PoolReset) -> None:
        if event.pool == "pages":
            for kind in ("pages", "cache"):
                self._add_pages(node, kind, -self._pages[node, kind])

    def _on_fault(self, node: int, event: events.FaultStarted) -> None:
        if len(self.faults) < _MAX_FAULTS:
            self.faults.setdefault(event.index, self.end_ns)

    def _on_killed(self, node: int, event: events.ReplicaKilled) -> None:
        for place in self.deployment.replica(event.role, event.replica):
            self._on_pool_reset(place.node, events.PoolReset("pages"))
            for queue in self._queues.pop(place.node, {}).values():
                self._add(queue, -1)
