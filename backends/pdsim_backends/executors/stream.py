"""Runs a model's work in launch order, apart from the host thread."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import torch

from pdsim.core.batch import Batch, Output
from pdsim.core.pages import Pages, pages_for
from pdsim_backends.executors.pool import KVPool

T = TypeVar("T")

_WARM_HOST_BYTES = 2**30

# The sum over the TP group, on the current stream. It may overwrite its argument.
AllReduce = Callable[[torch.Tensor], torch.Tensor]

# As GroupCoordinator.symmetric_pool: it gives `empty(shape, dtype)`, for tensors to be summed.
SymmetricPool = Callable[
    [], AbstractContextManager[Callable[[Sequence[int], torch.dtype], torch.Tensor]]
]

# Called off the host thread before each forward pass, which waits for it to return.
Gate = Callable[[Batch], None]

# Called to enqueue work on the device. What it returns is called once the device has finished.
Enqueue = Callable[[], Callable[[], T]]


class Forward(Protocol):
    def prepare(self, batch: Batch) -> Enqueue[Output]:
        """The host's share of a pass, which needs no turn on the card."""

    def warm_up(self) -> None:
        """Collective over the TP group. It may write to any page."""


class GpuLock(Protocol):
    """Held from just before work is enqueued until the device has finished it."""

    def acquire(self) -> object: ...

    def release(self) -> None: ...


@functools.cache
def stream_for(purpose: str, device: torch.device) -> torch.cuda.Stream:
    """One for the life of the process: torch caches memory by stream, and gives none of it back."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class StreamExecutor:
    """The executor port, with futures for awaitables. A failure is raised from its future.

    One thread enqueues and another waits for the device, so that the next batch is queued behind
    the one that is running. A future resolves only after its KV is in memory.
    """

    def __init__(
        self,
        forward: Forward,
        pool: KVPool,
        turns: GpuLock | None = None,
        gate: Gate | None = None,
        step_tokens: int = 1,
    ) -> None:
        self._step_tokens = step_tokens
        self._forward = forward
        self._gate = gate
        self._pool = pool
        self._turns = turns
        self._stream = None
        if pool.device.type == "cuda":
            torch.cuda.synchronize(pool.device)
            self._stream = stream_for("forward", pool.kv.device)
        self._launched: SimpleQueue[tuple[Callable[[], Enqueue[Any]], Future[Any]] | None]
        self._launched = SimpleQueue()
        self._running: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # Daemons, so that a rank stuck in a collective can still exit.
        self._threads = [
            threading.Thread(target=loop, name=name, daemon=True)
            for name, loop in (("forward", self._enqueue_all), ("results", self._collect_all))
        ]
        for thread in self._threads:
            thread.start()

    def launch(self, batch: Batch) -> Future[Output]:
        def prepare() -> Enqueue[Output]:
            if self._gate:
                self._gate(batch)
            if batch.kind == "decode" and any(row.count != self._step_tokens for row in batch.rows):
                raise NotImplementedError(
                    "a real decode step computes one token for each request, or as many as "
                    "`speculative` says; run other steps on `--backend sim`"
                )
            enqueue = self._forward.prepare(batch)

            def after_copies() -> Callable[[], Output]:
                for row in batch.rows:
                    for copy in row.extras.copies if row.extras else ():
                        if copy.position <= row.start:
                            self._pool.copy(copy.source, copy.target)
                return enqueue()

            return after_copies

        return self._submit(prepare)

    def copy(self, source: Pages, target: Pages) -> Future[None]:
        def enqueue() -> Callable[[], None]:
            self._pool.copy(source, target)
            return lambda: None

        return self._submit(lambda: enqueue)

    def offload(self, pages: Pages, tokens: int) -> Future[object]:
        def enqueue() -> Callable[[], object]:
            blocks = self._pool.copy_out(pages, tokens)
            return lambda: blocks

        return self._submit(lambda: enqueue)

    def restore(self, copy: object, pages: Pages) -> Future[None]:
        def enqueue() -> Callable[[], None]:
            assert isinstance(copy, list)
            self._pool.copy_in(copy, pages)
            return lambda: None

        return self._submit(lambda: enqueue)

    def warm_up(self, offloads: bool) -> None:
        """Launch every kernel once, from the thread and stream whose caches will serve it.

        Otherwise a request pays for loading it, and loading beside a spinning collective can hang.
        """

        def prepare() -> Enqueue[None]:
            self._forward.warm_up()
            return lambda: lambda: None

        self._submit(prepare).result()
        shape = self._pool.shape
        most = min(shape.slots, max(1, _WARM_HOST_BYTES // shape.token_bytes))
        for tokens in (1, most) if offloads else ():
            pages = ((0, pages_for(tokens, shape.page_size)),)
            self.restore(self.offload(pages, tokens).result(), pages).result()

    def close(self, timeout_s: float = 5) -> None:
        """Let launched work finish, unless it is stuck."""
        self._launched.put(None)
        for thread in self._threads:
            thread.join(timeout_s)

    def _submit(self, prepare: Callable[[], Enqueue[T]]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._launched.put((prepare, future))
        return future

    @torch.no_grad()
    def _enqueue_all(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        while work := self._launched.get():
            prepare, future = work
            try:
                self._running.put(self._start(prepare(), future))
            except Exception as error:
                future.set_exception(error)
        self._running.put(None)

    def _start(self, enqueue: Enqueue[T], future: Future[T]) -> Callable[[], None]:
        if self._turns:
            self._turns.acquire()
        try:
            read = enqueue()
            finished = self._stream.record_event() if self._stream is not None else None
        except Exception:
            self._end_turn()
            raise

        def collect() -> None:
            try:
                try:
                    if finished is not None:
                        finished.synchronize()
                finally:
                    self._end_turn()
                future.set_result(read())
            except Exception as error:
                future.set_exception(error)

        return collect

    def _end_turn(self) -> None:
        if self._turns:
            self._turns.release()

    def _collect_all(self) -> None:
        while collect := self._running.get():
            collect()
