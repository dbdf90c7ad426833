"""`threading`, `queue` and thread pools, whose waits go through the gate."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from greenlet import getcurrent

from pdsim_backends.engines.inside.hooks import variant
from pdsim_backends.engines.sglang.inside.gate import Strand, current, gate_here, strand_here
from pdsim_backends.engines.sglang.wire import Park, Woken


def stand_ins() -> dict[str, ModuleType]:
    futures = variant(concurrent.futures, ThreadPoolExecutor=InlinePool)
    return {
        "threading": variant(
            threading, Thread=Thread, Lock=Lock, RLock=RLock, Condition=Condition, Event=Event
        ),
        "queue": variant(queue, Queue=Queue, SimpleQueue=Queue),
        "concurrent": variant(concurrent, futures=futures),
        "concurrent.futures": futures,
    }


class Waiters:
    def __init__(self) -> None:
        self._parked: list[Strand] = []

    def wait_until(self, is_done: Callable[[], Any], timeout_s: float | None = None) -> bool:
        if is_done():
            return True
        gate, strand = gate_here(), strand_here()
        end_ns = None if timeout_s is None else gate.now_ns + round(timeout_s * 1e9)
        while not is_done():
            if end_ns is not None and gate.now_ns >= end_ns:
                return False
            self._parked.append(strand)
            try:
                gate.wait(Park(end_ns and end_ns - gate.now_ns))
            finally:
                self._parked.remove(strand)
        return True

    def wake(self) -> None:
        for strand in self._parked:
            strand.gate.tell(Woken(strand.number))


class Lock:
    def __init__(self) -> None:
        self._owner: object = None
        self._waiters = Waiters()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._owner is not None:
            timeout_s = 0 if not blocking else None if timeout < 0 else timeout
            if not self._waiters.wait_until(lambda: self._owner is None, timeout_s):
                return False
        self._owner = getcurrent()
        return True

    def release(self) -> None:
        self._owner = None
        self._waiters.wake()

    def locked(self) -> bool:
        return self._owner is not None

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()


class RLock(Lock):
    _reentries = 0

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._owner is getcurrent():
            self._reentries += 1
            return True
        return super().acquire(blocking, timeout)

    def release(self) -> None:
        if self._reentries:
            self._reentries -= 1
        else:
            super().release()


class Condition:
    """`notify` wakes every waiter, which the library allows."""

    def __init__(self, lock: Lock | None = None) -> None:
        self._lock = lock or RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release
        self._waiters = Waiters()
        self._notices = 0

    def wait(self, timeout: float | None = None) -> bool:
        seen = self._notices
        self.release()
        is_notified = self._waiters.wait_until(lambda: self._notices > seen, timeout)
        self.acquire()
        return is_notified

    def wait_for(self, predicate: Callable[[], Any], timeout: float | None = None) -> Any:
        self.release()
        self._waiters.wait_until(predicate, timeout)
        self.acquire()
        return predicate()

    def notify(self, count: int = 1) -> None:
        self._notices += 1
        self._waiters.wake()

    notify_all = notify

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()


class Event:
    def __init__(self) -> None:
        self._is_set = False
        self._waiters = Waiters()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._waiters.wake()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        return self._waiters.wait_until(self.is_set, timeout)


class Queue(queue.Queue[Any]):
    def __init__(self, maxsize: int = 0) -> None:
        super().__init__(maxsize)
        lock = Lock()
        conditions = ("not_empty", "not_full", "all_tasks_done")
        vars(self).update({name: Condition(lock) for name in conditions}, mutex=lock)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """The library's own measures its timeout by the real clock."""
        if block:
            with self.not_empty:
                self.not_empty.wait_for(self._qsize, timeout)
        return super().get(block=False)


class Thread(threading.Thread):
    _number: int | None = None  # among its rank's threads

    def start(self) -> None:
        if not (gate := current()):
            super().start()
            return
        self._ended = Event()
        target = getattr(self, "_target", None)
        is_unnamed = self.name.startswith("Thread-")
        name = getattr(target, "__name__", "thread") if is_unnamed else self.name
        self._number = gate.spawn(name, self._run_to_end).number

    def join(self, timeout: float | None = None) -> None:
        if self._number is None:
            super().join(timeout)
        elif not (gate := gate_here()).is_ready and gate.strands[self._number].body:
            gate.strands[self._number].body = None  # no other thread has a turn during start-up
            self._run_to_end()
        else:
            self._ended.wait(timeout)

    def is_alive(self) -> bool:
        return super().is_alive() if self._number is None else not self._ended.is_set()

    def _run_to_end(self) -> None:
        try:
            self.run()
        finally:
            self._ended.set()


class InlinePool(concurrent.futures.Executor):
    """Runs each job in the thread that submits it. SGLang's transfer pools have one worker."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def submit(self, job: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(job(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
