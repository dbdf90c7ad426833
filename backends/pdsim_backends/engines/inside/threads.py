"""An engine's threads as tasks on the virtual clock: ordinary blocking code that awaits ports."""

from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class Thread:
    """`await Thread(body).run()` in a task. Until it ends, `body` may call `block`.

    `on_resume` is called whenever it is about to go on, to put its rank's globals in place.
    """

    def __init__(self, body: Callable[[], object], on_resume: Callable[[], None]) -> None:
        self._greenlet = greenlet(lambda _: body())
        self._on_resume = on_resume

    @property
    def frame(self) -> FrameType | None:
        """Where it is blocked."""
        frame: FrameType | None = self._greenlet.gr_frame
        return frame

    async def run(self) -> None:
        thread, value = self._greenlet, None
        try:
            while True:
                self._on_resume()
                thread.parent = getcurrent()
                wait = thread.switch(value)
                if thread.dead:
                    return
                value = await wait()
        finally:
            # Its task was closed. Unwind it now, and not whenever it is collected.
            while thread:
                self._on_resume()
                thread.parent = getcurrent()
                thread.throw()


def block(wait: Callable[[], Awaitable[T]]) -> T:
    """In a thread: `block(lambda: host.sleep(n))`. The thread's task makes the call."""
    parent = getcurrent().parent
    if parent is None:
        raise RuntimeError("the engine blocked outside any thread that pdsim runs")
    value: Any = parent.switch(wait)
    return value  # type: ignore[no-any-return]
