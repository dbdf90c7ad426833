"""When requests are sent: on a schedule, after the last answer, or when a client is free."""

from collections.abc import Iterator
from itertools import islice, repeat
from random import Random

from msgspec import Struct

from pdsim.core.keys import ns_from_s
from pdsim.core.request import Arrival, Request


class Turn(Struct, gc=False):
    request: Request
    pause_ns: int  # from the client's previous answer, if it had one


Conversation = tuple[int, Iterator[Turn]]  # the earliest that it may start, and its turns


class Clients:
    """Each conversation sends its next turn once the last has ended.

    No request depends on the order of the answers, so every backend sees the same ones.
    """

    def __init__(
        self, conversations: Iterator[Conversation], total: int, max_concurrency: int | None
    ) -> None:
        self.total = total
        self.notes: list[str] = []
        self.conversations = conversations
        self._max_concurrency = max_concurrency
        self._later_turns: dict[int, Iterator[Turn]] = {}

    def arrivals(self) -> Iterator[Arrival]:
        for at_ns, turns in islice(self.conversations, self._max_concurrency):
            request = next(turns).request
            self._later_turns[request.id] = turns
            yield Arrival(at_ns, request)

    def follow_ups(self, request_id: int, now_ns: int) -> list[Arrival]:
        turns = self._later_turns.pop(request_id, None)
        if turns is None:
            return []
        earliest_ns, turn = 0, next(turns, None)
        if turn is None and self._max_concurrency:
            earliest_ns, turns = next(self.conversations, (0, turns))
            turn = next(turns, None)
        if turn is None:
            return []
        self._later_turns[turn.request.id] = turns
        return [Arrival(max(earliest_ns, now_ns + turn.pause_ns), turn.request)]


def arrival_times(rate_per_s: float | None, burstiness: float, seed: int) -> Iterator[int]:
    """The first is at 0. Without a rate, so are the rest."""
    if rate_per_s is None:
        yield from repeat(0)
        return
    random, at_s = Random(f"{seed}/arrivals"), 0.0
    while True:
        yield ns_from_s(at_s)
        at_s += random.gammavariate(burstiness, 1 / burstiness) / rate_per_s
