"""One GPU that every rank uses in turn, as real ranks do under `shared_card`."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pdsim.sim.cost import CostModel
from pdsim.sim.kernel import FORWARD, Kernel


class _Turn(NamedTuple):
    nodes: range
    duration_ns: int
    on_end: Callable[[], None]
    is_prefill: bool


class Card:
    def __init__(
        self, kernel: Kernel, cost: CostModel, on_busy: Callable[[int, int], None]
    ) -> None:
        self._kernel = kernel
        self._turn_ns = cost.turn_ns
        self._governor = cost.new_governor()
        self._on_busy = on_busy
        self._queue: deque[_Turn] = deque()  # the holder first
        self._end_ns = 0

    def join(self, turn: _Turn) -> None:
        self._queue.append(turn)
        if len(self._queue) == 1:
            self._begin()

    def interrupt(self, node: int, wait_ns: int, duration_ns: int) -> int:
        """Work that takes no turn, such as a KV write. If another rank holds the card, it waits for
        a time slice and then lengthens that rank's turn. Gives the wait."""
        if not self._queue or node in self._queue[0].nodes:
            return 0
        left_ns = self._end_ns - self._kernel.now_ns
        if wait_ns >= left_ns:
            return left_ns
        self._end_ns += duration_ns
        return wait_ns

    def _begin(self) -> None:
        start_ns, duration_ns = self._kernel.now_ns + self._turn_ns, self._queue[0].duration_ns
        if self._governor and self._queue[0].is_prefill:
            duration_ns = self._governor.run(start_ns, duration_ns)
        self._end_ns = start_ns + duration_ns
        self._end_when_due(None)

    def _end_when_due(self, _: None) -> None:
        now_ns = self._kernel.now_ns
        if now_ns < self._end_ns:
            self._on_busy(now_ns, self._end_ns)
            self._kernel.call(self._end_ns - now_ns, FORWARD, self._end_when_due, None)
            return
        ended = self._queue.popleft()
        if self._queue:
            self._begin()
        ended.on_end()


class Turns:
    """One stream's work. It joins the card's queue only when its previous turn has ended, so a
    stream that always has work ready still lets the others through."""

    def __init__(self, kernel: Kernel, card: Card, nodes: range) -> None:
        self._kernel = kernel
        self._card = card
        self._nodes = nodes
        self._work: deque[tuple[int, _Turn]] = deque()  # and when each is ready

    def queue(
        self, launch_ns: int, duration_ns: int, on_end: Callable[[], None], is_prefill: bool = False
    ) -> None:
        turn = _Turn(self._nodes, duration_ns, on_end, is_prefill)
        self._work.append((self._kernel.now_ns + launch_ns, turn))
        if len(self._work) == 1:
            self._join_when_ready()

    def _join_when_ready(self) -> None:
        ready_ns, turn = self._work[0]
        delay_ns, priority = max(0, ready_ns - self._kernel.now_ns), FORWARD + self._nodes[0]
        self._kernel.call(delay_ns, priority, self._card.join, turn._replace(on_end=self._end))

    def _end(self) -> None:
        _, turn = self._work.popleft()
        if self._work:
            self._join_when_ready()
        turn.on_end()
