"""Coroutines on SimPy's clock.

SimPy's own processes allocate several objects for each wait and cannot be frozen by a crash, so a
task here is one reusable SimPy event that resumes its coroutine when it is processed. Objects that
are made for every event are msgspec structs, whose constructors run in C.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Generator
from types import EllipsisType, coroutine
from typing import Any, Generic, Protocol, TypeVar, cast

import simpy
from msgspec import Struct

from pdsim.core import ports

T = TypeVar("T")

# What happens first within one nanosecond. Adding the node makes ties independent of the order of
# scheduling, which is what lets parked and literal runs agree exactly.
DELIVERY, LANDING, TASK, FORWARD, SCHEDULER, LAST = (rank << 20 for rank in range(6))


class Blocker(Protocol):
    def describe_wait(self, task: "Task") -> tuple[str, tuple[str, ...]]:
        """The operation, and the names of those that it waits for."""


# Waits yield Ellipsis, so that asyncio's bare yield is not taken for one.
@coroutine
def _suspend() -> Generator[EllipsisType, Any, Any]:
    return (yield ...)


suspend = cast(Callable[[], Awaitable[Any]], _suspend)


async def ready(value: T) -> T:
    return value


def _call(call: "Call") -> None:
    call.function(call.argument)


class Call(Struct):
    """A SimPy event, as far as `Environment.step` is concerned, that calls one function."""

    function: Callable[[Any], None]
    argument: Any
    callbacks: tuple[Callable[["Call"], None]] = (_call,)
    _ok: bool = True


class Task:
    _ok = True

    def __init__(self, kernel: "Kernel", node: int, name: str, body: ports.Task) -> None:
        self.kernel = kernel
        self.node = node
        self.name = name
        self.body = body
        self.priority = node + (SCHEDULER if name == "scheduler" else TASK)
        self.callbacks = _RESUME
        self.value: Any = None
        self.blocker: Blocker | None = None
        self.resumed_ns = 0
        self.is_alive = True

    def resume(self) -> None:
        """Run it, and then any task that it made ready."""
        kernel, task = self.kernel, self
        now_ns, ready = kernel.env._now, kernel.ready
        while True:
            if task.is_alive:
                kernel.current, task.blocker, task.resumed_ns = task, None, now_ns
                try:
                    if task.body.send(task.value) is not ...:
                        task.body.throw(TypeError("only ports may be awaited, not asyncio"))
                except StopIteration:
                    del kernel.tasks[task]
                except (Exception, SystemExit, Stopped) as error:
                    task.is_alive = False
                    kernel.on_error(task, error)
            if not ready:
                break
            task = ready.popleft()
        kernel.current = kernel.nobody

    def wake(self, value: Any = None) -> None:
        """Run it now, or as soon as the running task waits."""
        self.value = value
        if self.kernel.current is self.kernel.nobody:
            self.resume()
        else:
            self.kernel.ready.append(self)


_RESUME = (Task.resume,)


class Stopped(BaseException):
    """Raised inside a task that never yields. Not an Exception, so that it cannot be swallowed."""


class Kernel:
    def __init__(self, on_error: Callable[[Task, BaseException], None]) -> None:
        # Typed loosely: SimPy's clock is a float to mypy, and `_now` spares a property call.
        self.env: Any = simpy.Environment()
        self.on_error = on_error
        self.tasks: dict[Task, None] = {}
        self.ready: deque[Task] = deque()
        self.nobody = cast(Task, None)
        self.current = self.nobody

    @property
    def now_ns(self) -> int:
        now_ns: int = self.env._now
        return now_ns

    def call(
        self, delay_ns: int, priority: int, function: Callable[[T], None], argument: T
    ) -> None:
        self.env.schedule(Call(function, argument), priority, delay_ns)

    def spawn(self, node: int, name: str, body: ports.Task) -> None:
        task = Task(self, node, name, body)
        self.tasks[task] = None
        if self.current is self.nobody:
            self.env.schedule(task, task.priority, 0)
        else:
            self.ready.append(task)

    def sleep(self, duration_ns: int) -> Awaitable[None]:
        task = self.current
        task.callbacks, task.value = _RESUME, None
        self.env.schedule(task, task.priority, duration_ns if duration_ns > 0 else 1)
        return suspend()

    def kill(self, nodes: Callable[[int], bool]) -> None:
        for task in [task for task in self.tasks if nodes(task.node)]:
            task.is_alive = False
            del self.tasks[task]
            try:
                task.body.close()
            except Exception:  # a patch's `finally` may do anything; the node is dead either way
                continue


class Future(Struct, Generic[T], eq=False):
    """The outcome of something that has started. One task may await it."""

    kernel: Kernel
    blocker: Blocker | None = None
    is_done: bool = False
    waiter: Task | None = None
    value: Any = None

    def resolve(self, value: T) -> None:
        """Only the first outcome counts, so a timeout can race with the real one."""
        if not self.is_done:
            self.is_done, self.value = True, value
            if self.waiter:
                self.waiter.wake()

    def __await__(self) -> Generator[EllipsisType, Any, T]:
        if not self.is_done:
            self.waiter = self.kernel.current
            self.waiter.blocker = self.blocker
            yield ...
        value: T = self.value
        return value
