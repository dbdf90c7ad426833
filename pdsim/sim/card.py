"""One GPU that every rank uses in turn, as real ranks do under `shared_card`."""

from collections import deque
from collections.abc import Callable

from pdsim.sim.kernel import Kernel


class Card:
    def __init__(self, turn_ns: int) -> None:
        self.turn_ns = turn_ns
        self.free_ns = 0

    def interrupt(self, now_ns: int, duration_ns: int) -> None:
        """Work that takes no turn, such as a KV write, puts off the turns that follow."""
        if self.free_ns > now_ns:
            self.free_ns += duration_ns


class Turns:
    """One stream's work. It joins the card's queue only when its previous turn has ended, so a
    stream that always has work ready still lets the others through."""

    def __init__(self, kernel: Kernel, card: Card, priority: int) -> None:
        self._kernel = kernel
        self._card = card
        self._priority = priority
        self._work: deque[tuple[int, int, Callable[[int], None]]] = deque()

    def queue(self, ready_ns: int, duration_ns: int, ends_at: Callable[[int], None]) -> None:
        """`ends_at` is told the time as soon as it is known."""
        self._work.append((ready_ns, duration_ns, ends_at))
        if len(self._work) == 1:
            self._await_ready()

    def _await_ready(self) -> None:
        delay_ns = max(0, self._work[0][0] - self._kernel.now_ns)
        self._kernel.call(delay_ns, self._priority, self._join, None)

    def _join(self, _: None) -> None:
        card, now_ns = self._card, self._kernel.now_ns
        _ready_ns, duration_ns, ends_at = self._work[0]
        card.free_ns = max(now_ns, card.free_ns) + card.turn_ns + duration_ns
        ends_at(card.free_ns)
        self._kernel.call(card.free_ns - now_ns, self._priority, self._leave, None)

    def _leave(self, _: None) -> None:
        self._work.popleft()
        if self._work:
            self._await_ready()
