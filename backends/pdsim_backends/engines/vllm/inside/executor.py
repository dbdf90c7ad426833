"""vLLM's multiprocess executor and its workers' loops, over message queues in memory."""

import pickle
import threading
from collections import deque
from collections.abc import Sized
from functools import partial
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc

from pdsim_backends.engines.vllm.inside.network import News
from pdsim_backends.engines.vllm.inside.process import Process, here


class Ranks(list[Process]):
    """The processes of one replica."""


class _Queue:
    """For one reader, which gets a copy as it would through shared memory."""

    shutting_down = False

    def __init__(self, reader: Process) -> None:
        self._reader = reader
        self._items: deque[bytes] = deque()
        self._changed = reader.host.signal("a message queue")
        reader.part(News).listeners.append(self._changed.set)

    def enqueue(self, item: object) -> None:
        self._items.append(pickle.dumps(item))
        self._changed.set()

    def readable(self) -> bool:
        return bool(self._items)

    def spin_until_readable(self, pending: Sized, deadline_s: float) -> None:
        """Or until there is news: polling in between would find nothing."""
        if not self._items and not len(pending):
            self._reader.wait(self._changed)

    def dequeue(self, timeout: float | None = None, indefinite: bool = False) -> Any:
        while not self._items:
            if not self._reader.wait(self._changed, timeout):
                raise TimeoutError
        return pickle.loads(self._items.popleft())


class _Broadcast(list[_Queue]):
    def enqueue(self, item: object) -> None:
        for each in self:
            each.enqueue(item)


class _WorkerProc(WorkerProc):  # type: ignore[misc]
    def _init_message_queues(self, queues: tuple[_Queue, _Queue], vllm_config: Any) -> None:
        self.rpc_broadcast_mq, self.worker_response_mq = queues

    @staticmethod
    def setup_proc_title_and_log_prefix(enable_ep: bool) -> None:
        pass

    def enqueue_output(self, output: Any) -> None:
        if isinstance(output, Exception):  # the engine would die of it, knowing only its text
            here().on_error(here(), output)
        super().enqueue_output(output)


class InMemoryExecutor(MultiprocExecutor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        core, ranks = here(), here().part(Ranks)
        self.is_failed, self.failure_callback, self.futures_queue = False, None, deque[Any]()
        self.world_size, self.output_rank = len(ranks), 0
        self.rpc_broadcast_mq = _Broadcast(map(_Queue, ranks))
        self.response_mqs = [_Queue(core) for _ in ranks]
        for rank, process in enumerate(ranks):
            process.spawn(f"Worker_TP{rank}", partial(self._serve, rank))

    def shutdown(self) -> None:
        pass

    def _serve(self, rank: int) -> None:
        queues = self.rpc_broadcast_mq[rank], self.response_mqs[rank]
        worker = _WorkerProc(self.vllm_config, rank, rank, "", queues, threading.Lock(), not rank)
        worker.worker_busy_loop()
