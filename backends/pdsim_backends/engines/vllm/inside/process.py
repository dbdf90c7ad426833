"""A rank's process, whose threads are greenlets and whose clock is the scenario's.

`install` hooks `time` and `threading` themselves. Queues, events, futures and thread pools all
wait on a `Condition`, so they run as they are.
"""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

from greenlet import getcurrent, greenlet

from pdsim.core.keys import ns_from_s
from pdsim.core.ports import RankPorts, Signal
from pdsim.scenario.topology import Place
from pdsim_backends.engines.inside.hooks import around

T = TypeVar("T")

EPOCH_S = 1_767_225_600  # the start of 2026, for log lines
_UPTIME_S = 1000  # for each node: no two hosts have the same monotonic clock


class Thread(greenlet):
    def __init__(self, name: str, body: Callable[[], object]) -> None:
        super().__init__(lambda _: body())
        self.name = name
        self.blocked_ns = 0
        self.is_pausable = False  # a pause stops the main loops, and no helper thread
        self.sleep: Callable[[float], None] | None = None  # in place of `time.sleep`
        self.before_blocking: Callable[[], None] | None = None


class Process:
    current: ClassVar["Process | None"] = None

    def __init__(
        self, place: Place, ports: RankPorts, on_error: Callable[["Process", BaseException], None]
    ) -> None:
        self.place, self.ports, self.host = place, ports, ports.host
        self.threads: list[Thread] = []
        self.globals: dict[tuple[object, str], object] = {}  # vLLM's, by module and name
        self.parts: dict[type, Any] = {}  # what each stand-in needs of the world
        self.switches = 0
        self.on_error = on_error

    def part(self, kind: type[T]) -> T:
        part: T = self.parts[kind]
        return part

    def spawn(self, name: str, body: Callable[[], object]) -> Thread:
        self.threads.append(thread := Thread(name, body))
        self.host.spawn(name, self._run(thread))
        return thread

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For a task that calls vLLM, and does not block."""
        outer = Process.current
        self._enter()
        try:
            yield
        except Exception as error:
            self.on_error(self, error)
        finally:
            Process.current = outer

    def block(self, awaitable: Awaitable[T]) -> T:
        thread = getcurrent()
        if not isinstance(thread, Thread) or thread.parent is None:
            raise RuntimeError("vLLM blocked outside any of its threads")
        thread.blocked_ns = self.host.now_ns()
        value: T = thread.parent.switch(awaitable)
        if thread.is_pausable and (pause := getattr(self.host, "sit_out_pause", None)):
            thread.parent.switch(pause())
        return value

    def wait(self, signal: Signal, timeout_s: float | None = None) -> bool:
        return self.block(signal.wait(None if timeout_s is None else ns_from_s(timeout_s)))

    def _enter(self) -> None:
        Process.current = self
        for (module, name), value in self.globals.items():
            setattr(module, name, value)

    def _switch(self, thread: Thread, resume: Callable[[], Any]) -> Any:
        self.switches += 1
        self._enter()
        thread.parent = getcurrent()
        try:
            return resume()
        finally:
            Process.current = None

    async def _run(self, thread: Thread) -> None:
        value = None
        try:
            while True:
                awaitable = self._switch(thread, partial(thread.switch, value))
                if thread.dead:
                    return
                if thread.before_blocking:
                    thread.before_blocking()
                value = await awaitable
        except (Exception, SystemExit) as error:
            self.on_error(self, error)
        finally:
            while thread:  # its rank was killed: unwind it now, and not when it is collected
                self._switch(thread, thread.throw)


def here() -> Process:
    assert Process.current, "vLLM ran outside any rank"
    return Process.current


def install() -> None:
    """Before vLLM is imported, so that what it imports by name is hooked too."""
    clocks = {"time": _wall_ns, "monotonic": _uptime_ns, "perf_counter": _uptime_ns}
    for name, clock in clocks.items():
        setattr(time, name, partial(_read, getattr(time, name), clock))
    around(time, "sleep", _sleep)
    around(threading.Condition, "wait", _wait)
    around(threading.Thread, "start", _start)
    around(threading.Thread, "is_alive", _is_alive)
    queue.SimpleQueue = vars(queue)["_PySimpleQueue"]  # type: ignore[misc]


def _wall_ns(process: Process) -> int:
    return EPOCH_S * 10**9 + process.host.now_ns()


def _uptime_ns(process: Process) -> int:
    return process.place.node * _UPTIME_S * 10**9 + process.host.now_ns()


def _read(real: Callable[[], float], clock: Callable[[Process], int]) -> float:
    return clock(Process.current) / 1e9 if Process.current else real()


def _sleep(real: Callable[[float], None], seconds: float) -> None:
    if not (process := Process.current):
        real(seconds)
    elif own := getattr(getcurrent(), "sleep", None):
        own(seconds)
    else:
        process.block(process.host.sleep(ns_from_s(seconds)))


class _Waiter:
    """What `Condition.notify` releases."""

    def __init__(self, signal: Signal) -> None:
        self.signal, self.release = signal, signal.set


def _wait(real: Callable[..., bool], condition: Any, timeout: float | None = None) -> bool:
    if not (process := Process.current):
        return real(condition, timeout)
    if timeout is not None and timeout <= 0:
        return False
    condition._waiters.append(waiter := _Waiter(process.host.signal("a condition")))
    held = condition._release_save()
    try:
        return process.wait(waiter.signal, timeout)
    finally:
        condition._acquire_restore(held)
        if waiter in condition._waiters:
            condition._waiters.remove(waiter)


def _start(real: Callable[[Any], None], thread: Any) -> None:
    if process := Process.current:
        thread.pdsim_thread = process.spawn(thread.name, thread.run)
    else:
        real(thread)


def _is_alive(real: Callable[[Any], bool], thread: Any) -> bool:
    return not thread.pdsim_thread.dead if hasattr(thread, "pdsim_thread") else real(thread)
