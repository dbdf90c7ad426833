"""The one interface that `fuzz` and `sweep` hand their work to."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol, TypeVar

Task = TypeVar("Task")
Item = TypeVar("Item")


class Workers(Protocol):
    size: int  # how many tasks run at once

    def stream(
        self,
        function: Callable[[Task], Iterator[Item]],
        tasks: Sequence[Task],
        files: Sequence[str] = (),
    ) -> Generator[tuple[int, Item], None, None]:
        """What each task yields, with the task's index, once and in the task's own order.

        `function` is a module's generator function, and must yield the same whenever it is given
        the same task: a lost worker's task starts again, and what had arrived is skipped. Tasks
        name the paths in `files`. Closing the stream stops them, and so does an error in one.
        """


class ThisProcess:
    size = 1

    def stream(
        self,
        function: Callable[[Task], Iterator[Item]],
        tasks: Sequence[Task],
        files: Sequence[str] = (),
    ) -> Generator[tuple[int, Item], None, None]:
        for index, task in enumerate(tasks):
            for item in function(task):
                yield index, item
