"""Ends a run as soon as so many requests have been late that it cannot pass."""

from collections import deque

from pdsim.core.events import Event, FirstToken, Submitted
from pdsim.study.sweep.result import Objectives

# Later than this, a run is nearly paid for, and its figures say how far off the rate is.
_LAST_SHARE_TO_END_AT = 0.7


class CannotPass(BaseException):
    """Not an Exception, which the simulator would take for a crash of the scheduler."""


class LateRequests:
    """An observer. It counts only TTFT, by which an overload shows first."""

    def __init__(self, objectives: Objectives, requests: int) -> None:
        self.submitted = 0
        self._limit_ns = objectives.ttft_ms * 1e6
        self._requests = requests
        self._misses_left = requests * (1 - objectives.attainment_percent / 100) + 1
        self._deadlines: deque[tuple[float, int]] = deque()  # with the rid
        self._answered: set[int] = set()

    @property
    def share_run(self) -> float:
        return self.submitted / self._requests

    def __call__(self, at_ns: int, node: int, event: Event) -> None:
        if type(event) is FirstToken:
            self._count_until(at_ns)
            self._answered.add(event.rid)
        elif type(event) is Submitted:
            self._count_until(at_ns)
            self.submitted += 1
            self._deadlines.append((at_ns + self._limit_ns, event.request.id))

    def _count_until(self, now_ns: int) -> None:
        while self._deadlines and self._deadlines[0][0] < now_ns:
            self._misses_left -= self._deadlines.popleft()[1] not in self._answered
            if self._misses_left < 0 and self.share_run <= _LAST_SHARE_TO_END_AT:
                raise CannotPass
