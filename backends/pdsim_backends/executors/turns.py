"""Processes that share a card use it one at a time, in the order that they asked.

Left to the driver's time slices, two forward passes slow each other by amounts that nothing can
predict. A turn must not span a collective with another rank on the same card.
"""

import fcntl
import os
import threading
from pathlib import Path

_COUNTER_BYTES = 8


class Turns:
    """A queue in a file: ticket n holds a lock on byte n, and waits for the byte before it.

    The kernel drops a dead process's locks, so a killed rank holds nobody up. Locks belong to the
    process: open one `Turns` in each. Any thread may release.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._mine = threading.Lock()
        self._byte = 0

    def acquire(self) -> None:
        self._mine.acquire()
        fcntl.lockf(self._file, fcntl.LOCK_EX, _COUNTER_BYTES, 0)
        ticket = int.from_bytes(os.pread(self._file, _COUNTER_BYTES, 0), "little") + 1
        os.pwrite(self._file, ticket.to_bytes(_COUNTER_BYTES, "little"), 0)
        self._byte = _COUNTER_BYTES + ticket
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._byte)
        fcntl.lockf(self._file, fcntl.LOCK_UN, _COUNTER_BYTES, 0)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._byte - 1)

    def release(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 2, self._byte - 1)
        self._mine.release()

    def close(self) -> None:
        os.close(self._file)
