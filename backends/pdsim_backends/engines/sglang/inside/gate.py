"""Lets one of the rank's threads run at a time, and only when pdsim says so."""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from pdsim.core.events import Crashed
from pdsim_backends.engines.sglang.wire import (
    SCHEDULER_THREAD,
    Channel,
    Deed,
    Exited,
    Report,
    Resume,
    ThreadStarted,
    Unsupported,
    Wait,
)


class Gate:
    """The thread that reported last reads the next `Resume`, and hands it on if it is another's."""

    def __init__(self, address: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        self._channel: Channel[Resume] = Channel(connection, Resume)
        self._turns = [threading.Semaphore(0)]
        self._local = threading.local()
        self._deeds: list[Deed] = []
        self._resume = Resume(SCHEDULER_THREAD, 0)

    def open(self) -> None:
        """Called by the scheduler's thread once start-up, which runs freely, is over."""
        self._local.number = SCHEDULER_THREAD

    @property
    def holds_this_thread(self) -> bool:
        return hasattr(self._local, "number")

    @property
    def now_ns(self) -> int:
        return self._resume.now_ns

    def tell(self, deed: Deed) -> None:
        self._deeds.append(deed)

    def wait(self, wait: Wait) -> Resume:
        number: int = self._local.number
        if self._report(wait) != number:
            self._turns[number].acquire()
        return self._resume

    def adopt(self, name: str, body: Callable[[], None]) -> Callable[[], None]:
        """What a new thread should run in place of `body`."""
        number = len(self._turns)
        self._turns.append(threading.Semaphore(0))
        self.tell(ThreadStarted(number, name))

        def run() -> None:
            self._local.number = number
            self._turns[number].acquire()
            try:
                body()
            except Exception as error:  # as in SGLang, the process lives on without the thread
                self._note_if_unsupported(error)
            self._report(Exited())

        return run

    def crash(self, error: Exception) -> None:
        self._note_if_unsupported(error)
        stack = _describe(traceback.walk_tb(error.__traceback__))
        self.tell(Crashed(f"{type(error).__name__}: {error}", stack))
        self.wait(Exited())

    def _note_if_unsupported(self, error: Exception) -> None:
        traceback.print_exception(error)
        cause = error.__context__ or error  # a transfer thread raises anew what it has caught
        origin = traceback.extract_tb(cause.__traceback__)[-1]
        if origin.filename.startswith(os.path.dirname(__file__)) or "CUDA" in str(cause):
            self.tell(Unsupported(f"{cause!r} at {origin.filename}:{origin.lineno}"))

    def _report(self, wait: Wait) -> int:
        deeds, self._deeds = self._deeds, []
        try:
            self._channel.send(Report(deeds, wait, sglang_stack()))
            resume = self._resume = self._channel.receive()
        except (EOFError, ConnectionError):
            os._exit(0)
        if resume.thread != self._local.number:
            self._turns[resume.thread].release()
        return resume.thread


def sglang_stack() -> tuple[str, ...]:
    return _describe(traceback.walk_stack(sys._getframe()))[::-1]


def _describe(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    return tuple(
        f"sglang/srt/{path}:{line} in {frame.f_code.co_name}"
        for frame, line in frames
        if (path := frame.f_code.co_filename.partition("/sglang/srt/")[2])
    )
