"""Worker processes on this machine."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Self

from pdsim.workers.base import Item, Task
from pdsim.workers.process import MOST_ATTEMPTS, WorkerProcess, lost_too_often


@dataclass
class _Attempt:
    index: int
    items_to_skip: int


class LocalWorkers:
    def __init__(self, size: int) -> None:
        self.size = size
        self._idle: list[WorkerProcess] = []
        self._busy: dict[WorkerProcess, _Attempt] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_busy()
        while self._idle:
            self._idle.pop().close()

    def stream(
        self,
        function: Callable[[Task], Iterator[Item]],
        tasks: Sequence[Task],
        files: Sequence[str] = (),
    ) -> Generator[tuple[int, Item], None, None]:
        waiting, busy = deque(range(len(tasks))), self._busy
        delivered, deaths = Counter[int](), Counter[int]()
        try:
            while waiting or busy:
                while waiting and len(busy) < self.size:
                    index = waiting.popleft()
                    process = self._idle.pop() if self._idle else WorkerProcess()
                    busy[process] = _Attempt(index, delivered[index])
                    process.start(function, tasks[index])
                ready = wait([process.connection for process in busy])
                for process in [each for each in busy if each.connection in ready]:
                    attempt, reply = busy[process], process.receive()
                    if reply is None:
                        process.close()
                        waiting.appendleft(busy.pop(process).index)
                        deaths[attempt.index] += 1
                        if deaths[attempt.index] == MOST_ATTEMPTS:
                            raise lost_too_often()
                    elif reply[0] == "error":
                        raise reply[1]
                    elif reply[0] == "done":
                        self._idle.append(process)
                        del busy[process]
                    elif attempt.items_to_skip:
                        attempt.items_to_skip -= 1
                    else:
                        delivered[attempt.index] += 1
                        yield attempt.index, reply[1]
        finally:
            self._stop_busy()

    def _stop_busy(self) -> None:
        while self._busy:
            self._busy.popitem()[0].close()
