"""Whether a rank's device or transport is at work, which no event says."""

import threading
import time


class BusyTracker:
    """A timeout behind slow work is no stall, so the judge has to know. Any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way = 0
        self._since_ns = 0
        self._has_ended = False

    def begin(self) -> None:
        with self._lock:
            if not self._under_way:
                self._since_ns = time.monotonic_ns()
            self._under_way += 1

    def end(self) -> None:
        with self._lock:
            self._under_way = max(0, self._under_way - 1)
            self._since_ns, self._has_ended = time.monotonic_ns(), True

    def look(self) -> int | None:
        """How long the current work has taken. None if there has been none since the last look."""
        with self._lock:
            has_ended, self._has_ended = self._has_ended, False
            if self._under_way:
                return time.monotonic_ns() - self._since_ns
            return 0 if has_ended else None
