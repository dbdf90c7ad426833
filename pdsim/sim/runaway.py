"""Stops a task that loops or blocks without yielding, which no simulated deadline could."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from types import FrameType

from pdsim.sim.kernel import Kernel, Stopped

_CPU_LIMIT_S = 2.0
_WALL_LIMIT_S = 5.0  # longer, since a busy machine also keeps a task waiting


@contextmanager
def stop_runaways(kernel: Kernel, work_seen: Callable[[], object]) -> Iterator[None]:
    """It needs the main thread and timer signals; without them it does nothing."""

    def watch(timer: int, number: int, limit_s: float, verb: str) -> None:
        last_seen = None

        def look(_: int, frame: FrameType | None) -> None:
            nonlocal last_seen
            task = kernel.current
            seen = task and (kernel.now_ns, work_seen())
            if seen and seen == last_seen and not _is_in_a_debugger(frame):
                raise Stopped(f"the {task.name} {verb} for {limit_s:g} s without yielding")
            last_seen = seen

        if not signal.getitimer(timer)[0]:  # or it is the caller's, such as a test's time limit
            undo.callback(signal.signal, number, signal.signal(number, look))
            undo.callback(signal.setitimer, timer, 0)
            signal.setitimer(timer, limit_s, limit_s)

    with ExitStack() as undo:
        if hasattr(signal, "setitimer") and threading.current_thread() == threading.main_thread():
            watch(signal.ITIMER_VIRTUAL, signal.SIGVTALRM, _CPU_LIMIT_S, "ran")
            watch(signal.ITIMER_REAL, signal.SIGALRM, _WALL_LIMIT_S, "blocked")
        yield


def _is_in_a_debugger(frame: FrameType | None) -> bool:
    modules = (each.f_globals.get("__name__", "") for each, _ in walk_stack(frame))
    return any(module in ("bdb", "pdb") or "pydevd" in module for module in modules)
