"""The one interface that `fuzz` and `sweep` hand their work to."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from pdsim.errors import InputError
from pdsim.scenario.limits import MAX_JOBS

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


@contextmanager
def open_workers(jobs: int | None, cluster: str | None) -> Iterator[Workers]:
    """By default one job, or on a cluster as many as it has threads."""
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs {jobs} is not between 1 and {MAX_JOBS:,}")
    if cluster is not None:
        try:
            from pdsim.workers.cluster import connect
        except ModuleNotFoundError:
            fix = "pip install 'pdsim-testbed[cluster]'"
            raise InputError(f"--cluster needs Dask distributed: {fix}") from None
        with connect(cluster, jobs) as workers:
            yield workers
    elif jobs and jobs > 1:
        from pdsim.workers.local import LocalWorkers

        with LocalWorkers(jobs) as local:
            yield local
    else:
        yield ThisProcess()
