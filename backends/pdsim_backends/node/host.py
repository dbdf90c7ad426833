"""The host port on a wall clock. asyncio drives the engine's coroutines; threads do what blocks."""

import asyncio
import select
import selectors
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from pdsim.core.batch import Horizon
from pdsim.core.events import Crashed
from pdsim.core.ports import Task
from pdsim_backends.node.records import Blocked, TaskState
from pdsim_backends.node.stacks import crash_of, task_stack

T = TypeVar("T")

# Nothing announces a one-sided write, or a message to another rank of the group. So a quiet
# scheduler still polls, less often the longer it has been quiet.
_SHORTEST_POLL_NS = 200_000
_LONGEST_POLL_NS = 5_000_000
_QUIET_NS_PER_POLL_NS = 16
_SELECT_LIMIT = 1024  # on descriptor numbers


class Abandoned(Exception):
    """A collective will never complete: its members disagreed, or one has ended its run."""


class _FineSelector(selectors.DefaultSelector):
    """epoll rounds every timer up to a millisecond, but select() can wait on epoll itself."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and self.fileno() < _SELECT_LIMIT:
            select.select([self.fileno()], [], [], timeout)
            timeout = 0
        return super().select(timeout)


def new_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_FineSelector())


class Pending(Generic[T]):
    """An operation that has started. Whoever awaits it shows in the wait graph as `blocked`."""

    def __init__(self, host: "LoopHost", blocked: Blocked | None) -> None:
        self._host = host
        self._blocked = blocked
        self._future: asyncio.Future[T] = host.loop.create_future()

    def resolve(self, value: T) -> None:
        if not self._future.done():
            self._future.set_result(value)

    def follow(self, work: Future[T]) -> "Pending[T]":
        """End as `work` does, on whichever thread that is; never, if it is `Abandoned`."""

        def settle() -> None:
            if self._future.done() or self._host.stopped:
                return
            if (error := work.exception()) is None:
                self._future.set_result(work.result())
            elif not isinstance(error, Abandoned):
                self._future.set_exception(error)

        work.add_done_callback(lambda _: self._host.call_from_thread(settle))
        return self

    def __await__(self) -> Generator[Any, None, T]:
        task = asyncio.current_task()
        self._host.blocked[task] = self._blocked, time.monotonic_ns()
        try:
            return (yield from self._future.__await__())
        finally:
            del self._host.blocked[task]


class LoopSignal:
    def __init__(self, host: "LoopHost", blocked: Blocked | None = None) -> None:
        self._host = host
        self._blocked = blocked
        self._is_set = False
        self._waiter: Pending[None] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._waiter:
            self._waiter.resolve(None)

    async def wait(self, timeout_ns: int | None = None) -> bool:
        if not self._is_set:
            self._waiter = waiter = Pending[None](self._host, self._blocked)
            timer = None
            if timeout_ns is not None:
                timer = self._host.loop.call_later(timeout_ns / 1e9, waiter.resolve, None)
            await waiter
            self._waiter = None
            if timer:
                timer.cancel()
        was_set, self._is_set = self._is_set, False
        return was_set


class LoopLock:
    def __init__(self, host: "LoopHost", name: str) -> None:
        self._host = host
        self.blocked = Blocked(f"lock {name!r}")
        self.holder = ""
        self._held = False
        self._queue: deque[Pending[None]] = deque()

    async def acquire(self) -> None:
        if self._held:
            self._queue.append(turn := Pending[None](self._host, self.blocked))
            await turn
        task = asyncio.current_task()
        self._held, self.holder = True, task.get_name() if task else ""

    def release(self) -> None:
        if self._queue:
            self._queue.popleft().resolve(None)
        else:
            self._held = False


class LoopHost:
    """Serves one run. A rank that `follows` never rests: its leader's next broadcast paces it."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_crash: Callable[[Crashed], None],
        follows: bool = False,
    ) -> None:
        self.loop = loop
        self.origin_ns = time.monotonic_ns()
        self.stopped = False
        self.busy_iterations = 0
        self.blocked: dict[object, tuple[Blocked | None, int]] = {}
        self._on_crash = on_crash
        self._follows = follows
        self._tasks: dict[asyncio.Task[None], Task] = {}
        self._input = LoopSignal(self)
        self._locks: WeakSet[LoopLock] = WeakSet()
        self._quiet_since_ns = 0

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.origin_ns

    def sleep(self, duration_ns: int) -> Awaitable[None]:
        return asyncio.sleep(duration_ns / 1e9)

    def spawn(self, name: str, task: Task) -> None:
        if self.stopped:
            task.close()
            return
        running = self.loop.create_task(task, name=name)
        self._tasks[running] = task
        running.add_done_callback(self._ended)

    def signal(self, name: str) -> LoopSignal:
        return LoopSignal(self, Blocked(f"signal {name!r}"))

    def lock(self, name: str) -> LoopLock:
        self._locks.add(lock := LoopLock(self, name))
        return lock

    async def rest(self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None) -> None:
        now_ns = self.now_ns()
        self.busy_iterations = 0 if quiet and not horizon else self.busy_iterations + 1
        if self.busy_iterations:
            self._quiet_since_ns = now_ns
        elif not self._follows:
            poll_ns = (now_ns - self._quiet_since_ns) // _QUIET_NS_PER_POLL_NS
            poll_ns = min(max(poll_ns, _SHORTEST_POLL_NS), _LONGEST_POLL_NS)
            if deadline_ns is not None:
                poll_ns = min(poll_ns, max(deadline_ns - now_ns, 0))
            if not await self._input.wait(poll_ns):
                return
            self._quiet_since_ns = self.now_ns()
        await asyncio.sleep(0)

    def wake(self) -> None:
        self._input.set()

    def call_later(self, delay_ns: int, call: Callable[[], object]) -> None:
        """Unless the run is over by then."""

        def due() -> None:
            if not self.stopped:
                call()

        self.loop.call_later(delay_ns / 1e9, due)

    def call_from_thread(self, call: Callable[[], object]) -> None:
        if not self.stopped:
            self.loop.call_soon_threadsafe(call)

    def task_states(self) -> list[TaskState]:
        states, now_ns = [], time.monotonic_ns()
        for running, task in self._tasks.items():
            blocked, since_ns = self.blocked.get(running, (None, now_ns))
            holder = "".join(lock.holder for lock in self._locks if lock.blocked is blocked)
            name = running.get_name()
            states.append(TaskState(name, task_stack(task), blocked, now_ns - since_ns, holder))
        return states

    async def stop(self) -> None:
        self.stopped = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error and not self.stopped:
            self._on_crash(crash_of(error))
