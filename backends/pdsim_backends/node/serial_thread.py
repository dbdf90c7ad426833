"""A thread for blocking calls that must keep their order."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class SerialThread:
    """Unlike a ThreadPoolExecutor's, its thread is a daemon: a call that hangs blocks no exit."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self, last_call: Callable[[], None] = lambda: None) -> Future[None]:
        """Done once everything submitted is."""
        future = self.submit(last_call)
        self._calls.put(None)
        return future

    def _serve(self) -> None:
        while work := self._calls.get():
            call, future = work
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)


def in_thread(name: str, call: Callable[[], T]) -> Future[T]:
    thread = SerialThread(name)
    future = thread.submit(call)
    thread.close()
    return future
