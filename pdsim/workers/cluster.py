"""Workers on a Dask cluster. Dask places the tasks, and starts a lost worker's again.

Each task runs in a process of its own beside the Dask worker. So a worker's threads each get a
core, a task can be stopped at once, and a patch that spins is caught as it is locally.
"""

import logging
import pickle
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from itertools import count
from typing import Any
from uuid import uuid4

import distributed

from pdsim.core.errors import InputError
from pdsim.workers.base import Item, Task
from pdsim.workers.bundle import FileBundle, moved_back
from pdsim.workers.process import MOST_ATTEMPTS, WorkerProcess, lost_too_often

_CONNECT_S = 5
_FIRST_WORKER_S = 5
_WITHOUT_WORKERS_S = 60  # time for a nanny or a batch system to replace the last one
_POLL_S = 0.05
_DISTRIBUTION = "pdsim-testbed"

dask: Any = distributed  # most of it is untyped


@contextmanager
def connect(address: str, jobs: int | None) -> Iterator["ClusterWorkers"]:
    with _quiet():
        try:
            if not address:  # Dask would start a cluster of its own
                raise ValueError("it is empty")
            client = dask.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"--cluster {address}: no Dask scheduler answers there ({error}); "
                "give the address that `dask scheduler` prints, such as tcp://10.0.0.5:8786"
            ) from None
        with closing(client):
            yield ClusterWorkers(client, address, jobs)


class ClusterWorkers:
    def __init__(self, client: Any, address: str, jobs: int | None) -> None:
        self._client = client
        self._address = address
        self._workers_seen_s = time.monotonic()
        with self._explaining():
            while not (threads := self._threads(_FIRST_WORKER_S)):
                time.sleep(_POLL_S)
            self._check_versions()
        self.size = jobs or threads
        self._most_at_once = jobs

    def stream(
        self,
        function: Callable[[Task], Iterator[Item]],
        tasks: Sequence[Task],
        files: Sequence[str] = (),
    ) -> Generator[tuple[int, Item], None, None]:
        client, name, bundle = self._client, f"pdsim-{uuid4().hex}", FileBundle.of(files)
        waiting, delivered = deque(range(len(tasks))), Counter[int]()
        running: list[Any] = []
        with self._explaining(), closing(dask.Queue(name, client)) as queue:
            # As a task's result, so that it is sent once and outlives any one worker.
            shared = client.submit(pickle.loads, pickle.dumps(bundle), key=f"{name}-files")
            try:
                while waiting or running:
                    while waiting and len(running) < (self._most_at_once or len(tasks)):
                        index = waiting.popleft()
                        work = pickle.dumps((function, tasks[index]))
                        key = f"{name}-{index}"
                        running.append(client.submit(_relay, work, shared, name, index, key=key))
                    ended = [future for future in running if future.done()]
                    for index, number, item in queue.get(batch=True):
                        if number == delivered[index]:
                            delivered[index] += 1
                            yield index, pickle.loads(item)
                    for future in ended:
                        running.remove(future)
                        if error := future.result():
                            raise pickle.loads(error)
                    if not ended:
                        self._threads(_WITHOUT_WORKERS_S)
                        time.sleep(_POLL_S)
            finally:
                if client.status == "running":
                    with suppress(OSError):
                        client.cancel([shared, *running])

    def _threads(self, patience_s: float) -> int:
        threads: int = sum(self._client.nthreads().values())
        if threads:
            self._workers_seen_s = time.monotonic()
        elif time.monotonic() - self._workers_seen_s > patience_s:
            raise InputError(
                f"--cluster {self._address}: it has had no worker for {patience_s} s; "
                f"start some with `dask worker {self._address}`"
            )
        return threads

    def _check_versions(self) -> None:
        wanted = version(_DISTRIBUTION)
        versions = self._client.run(version, _DISTRIBUTION, on_error="return")
        with suppress(ImportError):
            versions[self._address] = None
            versions[self._address] = self._client.run_on_scheduler(version, _DISTRIBUTION)
        for where, found in versions.items():
            if found != wanted:
                has = f"pdsim {found}" if isinstance(found, str) else "no pdsim"
                raise InputError(
                    f"--cluster {self._address}: {where} has {has}; "
                    f"install {_DISTRIBUTION} {wanted} on the scheduler and every worker"
                )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except dask.KilledWorker:
            raise lost_too_often() from None
        except (OSError, CancelledError, RuntimeError, AttributeError) as error:
            # Once the scheduler has gone, Dask fails in whichever way the call happens to.
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise InputError(
                f"--cluster {self._address}: the connection to the scheduler was lost ({error})"
            ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs a traceback for each failure that is also raised, and explained here."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


# On a Dask worker


def _relay(work: bytes, bundle: FileBundle, queue_name: str, index: int) -> bytes | None:
    """Passes on what the task yields, and returns the error that ended it, if one did."""
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="pdsim-"))
        queue = stack.enter_context(closing(dask.Queue(queue_name, dask.get_client())))
        try:
            function, task = bundle.unpack(root, pickle.loads(work))
        except InputError as error:
            return pickle.dumps(error)
        for _ in range(MOST_ATTEMPTS):
            process = stack.enter_context(closing(WorkerProcess()))
            process.start(function, task)
            for number in count():
                if not _wait_for(process):
                    return None
                if (reply := process.receive()) is None:
                    break
                if reply[0] == "done":
                    return None
                payload = pickle.dumps(moved_back(root, reply[1]))
                if reply[0] == "error":
                    return payload
                queue.put((index, number, payload))
        return pickle.dumps(lost_too_often())


def _wait_for(process: WorkerProcess) -> bool:
    """False once the task is no longer wanted. Dask marks it so, but cannot stop a thread."""
    worker = dask.get_worker()
    state = worker.state.tasks[worker.get_current_task()]
    while state.state != "cancelled" and not worker.status.name.startswith("clos"):
        if process.connection.poll(4 * _POLL_S):
            return True
    return False
