"""Chooses the workers that `--jobs` and `--cluster` ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_JOBS
from pdsim.workers.base import ThisProcess, Workers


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
