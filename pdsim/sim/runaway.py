"""Stops a task that loops without yielding, which no simulated deadline could."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pdsim.sim.kernel import Kernel, Stopped

_CPU_LIMIT_S = 2.0


@contextmanager
def stop_runaways(kernel: Kernel, work_seen: Callable[[], object]) -> Iterator[None]:
    """It needs the main thread and a CPU-time signal; without them it does nothing."""
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    last_seen = None

    def look(*_: object) -> None:
        nonlocal last_seen
        task = kernel.current
        seen = task and (kernel.now_ns, work_seen())
        if seen and seen == last_seen:
            raise Stopped(f"the {task.name} ran for {_CPU_LIMIT_S:g} s without yielding")
        last_seen = seen

    previous = signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_LIMIT_S, _CPU_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
