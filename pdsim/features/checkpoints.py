"""Copies of a window and a state as they stood after some prefix, least recently used first.

A hybrid model can start from cached KV only where it has one.
"""

from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from pdsim.core.pages import Pages, page_count
from pdsim.core.request import Spans


@dataclass(eq=False)
class Checkpoint:
    stream: int  # of its last token, which with `tokens` names the whole prefix
    tokens: int
    window: Pages  # in the order of its tokens
    state: Pages
    users: int = 0


class Checkpoints:
    def __init__(self) -> None:
        self.evictable_window_pages = self.evictable_states = 0
        self._known: dict[tuple[int, int], Checkpoint] = {}
        self._positions: dict[int, list[int]] = {}  # by stream, rising
        self._unused: OrderedDict[Checkpoint, None] = OrderedDict()

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._known.values())

    def has(self, stream: int, tokens: int) -> bool:
        return (stream, tokens) in self._known

    def latest(self, spans: Spans, most_tokens: int) -> Checkpoint | None:
        for stream, end in reversed(spans):
            positions = self._positions.get(stream, [])
            if index := bisect_right(positions, min(end, most_tokens)):
                return self._known[stream, positions[index - 1]]
        return None

    def add(self, checkpoint: Checkpoint) -> None:
        self._known[checkpoint.stream, checkpoint.tokens] = checkpoint
        insort(self._positions.setdefault(checkpoint.stream, []), checkpoint.tokens)
        self._unused[checkpoint] = None
        self._count(checkpoint, 1)

    def lock(self, checkpoint: Checkpoint) -> None:
        checkpoint.users += 1
        if checkpoint.users == 1:
            del self._unused[checkpoint]
            self._count(checkpoint, -1)

    def unlock(self, checkpoint: Checkpoint) -> None:
        checkpoint.users -= 1
        if not checkpoint.users:
            self._unused[checkpoint] = None
            self._count(checkpoint, 1)

    def evict_oldest(self) -> Checkpoint | None:
        if not self._unused:
            return None
        checkpoint, _ = self._unused.popitem(last=False)
        del self._known[checkpoint.stream, checkpoint.tokens]
        self._positions[checkpoint.stream].remove(checkpoint.tokens)
        if not self._positions[checkpoint.stream]:
            del self._positions[checkpoint.stream]
        self._count(checkpoint, -1)
        return checkpoint

    def _count(self, checkpoint: Checkpoint, sign: int) -> None:
        self.evictable_window_pages += sign * page_count(checkpoint.window)
        self.evictable_states += sign * page_count(checkpoint.state)


def stream_at(spans: Spans, tokens: int) -> int:
    """That of the last of a prompt's first `tokens`."""
    return next(stream for stream, end in spans if end >= tokens)
