"""One worker process, from both ends.

It is a fresh interpreter and not `multiprocessing`'s: that would run the user's script again, and
cannot be started from a Dask worker.
"""

import os
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal

from pdsim.core.errors import InputError

MOST_ATTEMPTS = 3  # a task that takes down this many processes would take down every other

# A task sends an item for each that it yields, and then one of the other two.
Reply = tuple[Literal["item", "done", "error"], Any]


class WorkerError(Exception):
    """A task raised something other than InputError. The message is its traceback."""


class WorkerProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent alone
            )
            self.connection = Connection(ours.detach())

    def start(self, function: Callable[[Any], Iterator[Any]], task: object) -> None:
        with suppress(ConnectionError):  # `receive` will tell
            self.connection.send((function, task))

    def receive(self) -> Reply | None:
        """None if the process has died."""
        try:
            reply: Reply = self.connection.recv()
        except (EOFError, OSError):
            return None
        return reply

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self.connection.close()


def lost_too_often() -> InputError:
    return InputError(
        f"{MOST_ATTEMPTS} worker processes died on the same task; "
        "if memory ran out, use fewer --jobs or a smaller workload"
    )


def _serve(connection: Connection) -> None:
    while True:
        try:
            function, task = connection.recv()
            for item in function(task):
                connection.send(("item", item))
            connection.send(("done", None))
        except InputError as error:
            connection.send(("error", error))
        except Exception:
            # Under the module's own name, since here it is __main__.
            from pdsim.workers.process import WorkerError

            connection.send(("error", WorkerError(traceback.format_exc())))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    sys.stdout = sys.stderr  # a patch may print, and the parent's stdout is for the result
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(ConnectionError):
        _serve(Connection(int(sys.argv[1])))
