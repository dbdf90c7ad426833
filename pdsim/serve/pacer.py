"""Holds the simulation to the wall clock."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns

from pdsim.scenario.topology import ROUTER
from pdsim.sim.kernel import LAST, Kernel

# The longest that the simulation keeps the event loop from its sockets.
_SLICE_NS = 5_000_000


class Pacer:
    """The clock stands at 0 until the first action, so that faults count from the first request.

    A slow machine delays the delivery of events, but never changes their simulated times.
    """

    def __init__(self, kernel: Kernel, on_error: Callable[[Exception], None]) -> None:
        self.lag_ns = self.worst_lag_ns = 0
        self._kernel = kernel
        self._on_error = on_error
        self._origin_ns: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_action_ns = 0
        self._is_stopped = False

    @property
    def has_started(self) -> bool:
        return self._origin_ns is not None

    @property
    def now_ns(self) -> int:
        return 0 if self._origin_ns is None else monotonic_ns() - self._origin_ns

    def act(self, action: Callable[[], None], ago_ns: int = 0) -> None:
        """Runs it on the router's node, dated back as far as the simulation has yet to come.

        Actions keep their order.
        """

        async def task() -> None:
            action()

        if self._origin_ns is None:
            self._origin_ns = monotonic_ns() - ago_ns
        kernel = self._kernel
        self._last_action_ns = max(self._last_action_ns, kernel.now_ns, self.now_ns - ago_ns)
        delay_ns = self._last_action_ns - kernel.now_ns
        kernel.call(delay_ns, LAST, lambda _: kernel.spawn(ROUTER, "client", task()), None)
        self.advance()

    def advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._is_stopped:
            return
        env, now_ns = self._kernel.env, self.now_ns
        self.lag_ns = max(0, now_ns - env.peek())
        self.worst_lag_ns = max(self.worst_lag_ns, self.lag_ns)
        try:
            while env.peek() <= now_ns and self.now_ns < now_ns + _SLICE_NS:
                env.step()
        except Exception as error:
            self.stop()
            self._on_error(error)
            return
        if self.has_started:
            delay_s = min(3600, (env.peek() - self.now_ns) / 1e9)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.advance)

    def stop(self) -> None:
        """From now on, actions wait for whoever steps the kernel."""
        self._is_stopped = True
        self.advance()
