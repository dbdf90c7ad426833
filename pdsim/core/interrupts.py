"""SIGINT and SIGTERM, for work that must end in good order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_OnProgress = Callable[[int, int | None], None]


class Interrupts:
    """A signal is remembered as well as raised, since a finaliser or a collector's hook that
    happens to be running swallows the exception."""

    def __init__(self) -> None:
        self.came = False
        self._raises = True

    def checking(self, on_progress: _OnProgress | None) -> _OnProgress:
        """A progress callback that raises again what may have been swallowed."""

        def check(done: int, total: int | None) -> None:
            if self.came:
                raise KeyboardInterrupt
            if on_progress:
                on_progress(done, total)

        return check

    def hold(self) -> None:
        """From now on a first signal is only remembered, so that results can be saved."""
        self._raises = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_repeat, self.came = self.came, True
        if self._raises or is_repeat:
            raise KeyboardInterrupt


@contextmanager
def watching_interrupts() -> Iterator[Interrupts]:
    """A signal that the program ignores, or handles in a way of its own, is left to it."""
    interrupts, usual = Interrupts(), (signal.SIG_DFL, signal.default_int_handler)
    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) in usual:
                undo.callback(signal.signal, number, signal.signal(number, interrupts._on_signal))
        yield interrupts
