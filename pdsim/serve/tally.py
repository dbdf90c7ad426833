"""Counts of what has passed through each scheduler."""

from collections import Counter

from pdsim.core import events
from pdsim.core.events import Event
from pdsim.core.queues import PREFILL_FORWARD
from pdsim.core.request import request_of
from pdsim.scenario.deployment import Deployment


class Tally:
    """What a scheduler's state does not show, by node. An observer."""

    def __init__(self, deployment: Deployment) -> None:
        self.prompt_tokens: Counter[int] = Counter()
        self.cached_tokens: Counter[int] = Counter()
        self._leaders = {place.node for place in deployment.places if place.is_leader}
        self._lengths: dict[int, int] = {}  # by request
        self._prefills: dict[int, int] = {}  # the node of each rid, until its first token
        self._generated: dict[int, Counter[int]] = {}  # by second

    def __call__(self, at_ns: int, node: int, event: Event) -> None:
        if isinstance(event, events.Streamed):
            second = at_ns // 10**9
            if second not in self._generated:
                self._generated = {second - 1: self.generated(at_ns), second: Counter()}
            self._generated[second][node] += len(event.rids)
        elif isinstance(event, events.Submitted):
            self._lengths[event.request.id] = event.request.input_tokens
        elif isinstance(event, events.Moved) and event.queue == PREFILL_FORWARD:
            if node in self._leaders and request_of(event.rid) in self._lengths:
                self._prefills[event.rid] = node
        elif isinstance(event, events.FirstToken):
            length = self._lengths.get(request_of(event.rid))
            if length and (prefill := self._prefills.pop(event.rid, None)):
                self.prompt_tokens[prefill] += length
                self.cached_tokens[prefill] += event.cached_tokens
        elif isinstance(event, events.Resolved):
            self._prefills.pop(event.rid, None)
            self._lengths.pop(request_of(event.rid), None)

    def generated(self, now_ns: int) -> Counter[int]:
        return self._generated.get(now_ns // 10**9 - 1, Counter())
