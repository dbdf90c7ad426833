"""Coroutines on SimPy's clock.

SimPy's own processes allocate several objects for each wait and cannot be frozen by a crash, so a
task here is one reusable SimPy event that resumes its coroutine when it is processed.
"""

from collections.abc import Awaitable, Callable, Generator
from types import coroutine
from typing import Any, Generic, Protocol, TypeVar, cast

import simpy

from pdsim import ports

T = TypeVar("T")

# What happens first within one nanosecond. Adding the node makes ties independent of the order of
# scheduling, which is what lets parked and literal runs agree exactly.
DELIVERY, LANDING, TASK, FORWARD, SCHEDULER, LAST = (rank << 20 for rank in range(6))


class Blocker(Protocol):
    def describe_wait(self, task: "Task") -> tuple[str, tuple[str, ...]]:
        """The operation, and the names of those that it waits for."""


@coroutine
def _suspend() -> Generator[None, Any, Any]:
    return (yield)


suspend = cast(Callable[[], Awaitable[Any]], _suspend)


async def ready(value: T) -> T:
    return value


class Call:
    """A SimPy event, as far as `Environment.step` is concerned, that calls one function."""

    __slots__ = ("argument", "callbacks", "function")
    _ok = True

    def __init__(self, function: Callable[[Any], None], argument: Any) -> None:
        self.function = function
        self.argument = argument
        self.callbacks = _CALL


def _call(call: Call) -> None:
    call.function(call.argument)


_CALL = (_call,)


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
        if not self.is_alive:
            return
        kernel = self.kernel
        kernel.current, self.blocker, self.resumed_ns = self, None, kernel.env._now
        try:
            if self.body.send(self.value) is not None:
                self.body.throw(TypeError("only ports may be awaited, not asyncio or the like"))
        except StopIteration:
            del kernel.tasks[self]
        except (Exception, SystemExit, Stopped) as error:
            self.is_alive = False
            kernel.on_error(self, error)
        kernel.current = kernel.nobody

    def wake(self, value: Any = None, delay_ns: int = 0) -> None:
        """Run it after `delay_ns`; at once if that is 0 and no task is running."""
        self.value = value
        kernel = self.kernel
        if delay_ns or kernel.current is not kernel.nobody:
            self.callbacks = _RESUME
            kernel.schedule(self, self.priority, delay_ns)
        else:
            self.resume()


_RESUME = (Task.resume,)


class Stopped(BaseException):
    """Raised inside a task that never yields. Not an Exception, so that it cannot be swallowed."""


class Kernel:
    def __init__(self, on_error: Callable[[Task, BaseException], None]) -> None:
        # Typed loosely: SimPy's clock is a float to mypy, and `_now` spares a property call.
        self.env: Any = simpy.Environment()
        self.schedule: Callable[[Task | Call, int, int], None] = self.env.schedule
        self.on_error = on_error
        self.tasks: dict[Task, None] = {}
        self.nobody = cast(Task, None)
        self.current = self.nobody

    @property
    def now_ns(self) -> int:
        now_ns: int = self.env._now
        return now_ns

    def call(
        self, delay_ns: int, priority: int, function: Callable[[T], None], argument: T
    ) -> None:
        self.schedule(Call(function, argument), priority, delay_ns)

    def spawn(self, node: int, name: str, body: ports.Task) -> None:
        task = Task(self, node, name, body)
        self.tasks[task] = None
        self.schedule(task, task.priority, 0)

    def sleep(self, duration_ns: int) -> Awaitable[None]:
        self.current.wake(None, max(1, duration_ns))
        return suspend()

    def kill(self, nodes: Callable[[int], bool]) -> None:
        for task in [task for task in self.tasks if nodes(task.node)]:
            task.is_alive = False
            del self.tasks[task]
            try:
                task.body.close()
            except Exception:  # a patch's `finally` may do anything; the node is dead either way
                continue


class Future(Generic[T]):
    """The outcome of something that has started. One task may await it."""

    __slots__ = ("blocker", "is_done", "kernel", "value", "waiter")

    def __init__(self, kernel: Kernel, blocker: Blocker | None = None) -> None:
        self.kernel = kernel
        self.blocker = blocker
        self.is_done = False
        self.waiter: Task | None = None

    def resolve(self, value: T) -> None:
        """Only the first outcome counts, so a timeout can race with the real one."""
        if not self.is_done:
            self.is_done, self.value = True, value
            if self.waiter:
                self.waiter.wake()

    def __await__(self) -> Generator[None, Any, T]:
        if not self.is_done:
            self.waiter = self.kernel.current
            self.waiter.blocker = self.blocker
            yield
        return self.value
