"""The Host port in simulation."""

from collections import deque
from collections.abc import Awaitable, Callable

from pdsim.core import ports
from pdsim.core.batch import Horizon, MultiStepOutput
from pdsim.sim.kernel import TASK, Future, Kernel, Task, ready, suspend
from pdsim.sim.pace import Pace


class SimSignal:
    def __init__(self, kernel: Kernel, name: str) -> None:
        self._kernel = kernel
        self._name = name
        self._is_set = False
        self._waiting: Future[bool] | None = None

    def set(self) -> None:
        if self._waiting and not self._waiting.is_done:
            self._waiting.resolve(True)
        else:
            self._is_set = True

    def wait(self, timeout_ns: int | None = None) -> Awaitable[bool]:
        if self._is_set:
            self._is_set = False
            return ready(True)
        self._waiting = Future(self._kernel, self)
        if timeout_ns is not None:
            self._kernel.call(max(1, timeout_ns), TASK, self._waiting.resolve, False)
        return self._waiting

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        return f"signal {self._name!r}", ()


class SimLock:
    def __init__(self, kernel: Kernel, name: str, task_name: Callable[[Task], str]) -> None:
        self._kernel = kernel
        self._name = name
        self._task_name = task_name
        self._queue: deque[Task] = deque()  # the holder first

    def acquire(self) -> Awaitable[None]:
        self._queue.append(self._kernel.current)
        if len(self._queue) == 1:
            return ready(None)
        self._kernel.current.blocker = self
        return suspend()

    def release(self) -> None:
        self._queue.popleft()
        if self._queue:
            self._queue[0].wake()

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        return f"lock {self._name!r}", (self._task_name(self._queue[0]),)


class SimHost:
    def __init__(
        self, kernel: Kernel, node: int, task_name: Callable[[Task], str], pace: Pace | None
    ) -> None:
        self._kernel = kernel
        self._env = kernel.env
        self._node = node
        self._task_name = task_name
        self._pace = pace

    def now_ns(self) -> int:
        now_ns: int = self._env._now
        return now_ns

    def sleep(self, duration_ns: int) -> Awaitable[None]:
        return self._kernel.sleep(duration_ns)

    def spawn(self, name: str, task: ports.Task) -> None:
        self._kernel.spawn(self._node, name, task)

    def signal(self, name: str) -> SimSignal:
        return SimSignal(self._kernel, name)

    def lock(self, name: str) -> SimLock:
        return SimLock(self._kernel, name, self._task_name)

    def rest(
        self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None
    ) -> Awaitable[MultiStepOutput | None]:
        assert self._pace, "only a rank has iterations"
        self._pace.rest(quiet, deadline_ns, horizon)
        return suspend()

    def wake(self) -> None:
        if self._pace:
            self._pace.poke(self._node)
