"""A process that has imported an engine, and its forks, which run whole executions."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pdsim.core import errors
from pdsim.core.errors import InputError
from pdsim_backends.engines import wire
from pdsim_backends.engines.adapter import Adapter

WatchedLines = Mapping[str, Sequence[int]]  # by path within the engine's package

_IMPORT_TIMEOUT_S = 900
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    # A process may fork only while it has one thread and no device.
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONHASHSEED": "0",  # engines iterate over sets of names
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling an engine and torch anew costs half a minute
}


class WorkerDiedError(Exception):
    """In the middle of an execution. The message is the end of its output."""


class Worker:
    """It ends when this process does. It imports in the background until `loaded` is asked for."""

    def __init__(
        self, adapter: Adapter, python: str, tree: str | None, watched: WatchedLines
    ) -> None:
        self._adapter, self._python, self._tree = adapter, python, tree
        self._owner = os.getpid()
        self._scratch = Path(tempfile.mkdtemp(prefix=f"pdsim-{adapter.name}-"))
        self._log = self._scratch / "worker.log"
        self._loaded: wire.Loaded | None = None
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        brief = {
            "descriptor": theirs.fileno(),
            "engine": adapter.name,
            "tree": tree,
            "watched": watched,
            "pdsim": str(Path(errors.__file__).parents[1]),
            "lent_path": [os.path.abspath(each) for each in sys.path if "-packages" in each],
        }
        (self._scratch / "brief.json").write_text(json.dumps(brief))
        script = Path(__file__).with_name("inside") / "main.py"
        with theirs, self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [python, "-P", str(script), str(self._scratch / "brief.json")],
                env={**os.environ, **_ENVIRONMENT, **adapter.environment}
                | {"TMPDIR": str(self._scratch)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the parent alone
            )

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    @property
    def loaded(self) -> wire.Loaded:
        if self._loaded is None:
            try:
                self._loaded = _receive(self._connection, wire.Loaded, _IMPORT_TIMEOUT_S)
            except (EOFError, OSError, InputError) as error:
                cause = str(error) if isinstance(error, InputError) else self.output()
                self.close()
                where = f" from {self._tree}" if self._tree else ""
                raise InputError(
                    f"{self._python} could not import and hook {self._adapter.title}{where}:\n"
                    + cause
                ) from None
        assert self._loaded
        return self._loaded

    def close(self) -> None:
        """Its forks end with it."""
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._socket.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def fork(self) -> tuple[int, Connection]:
        assert self.loaded
        os.truncate(self._log, 0)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"f"], [theirs.fileno()])
        connection = Connection(ours.detach())
        return wire.receive(connection, int, _IMPORT_TIMEOUT_S), connection

    def output(self) -> str:
        text = self._log.read_text(errors="replace") if self._log.exists() else ""
        return "\n".join(text.splitlines()[-12:]) or "it left no output"


class Fork:
    """Its first execution, and the first after `close`, find an engine that has never run."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._running: tuple[int, Connection] | None = None

    def execute(self, order: wire.Execute, timeout_s: float) -> wire.Executed:
        """Raises TimeoutError or WorkerDiedError, and is then closed."""
        try:
            self._running = _, connection = self._running or self._worker.fork()
            wire.send(connection, order)
            executed: wire.Executed = _receive(connection, wire.Executed, timeout_s)
        except BaseException as error:
            self.close()  # or its answer could be taken for the next one's
            if isinstance(error, EOFError | ConnectionError):
                raise WorkerDiedError(self._worker.output()) from None
            raise
        return executed

    def close(self) -> None:
        if self._running:
            (pid, connection), self._running = self._running, None
            connection.close()
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def _receive(connection: Connection, kind: Any, timeout_s: float) -> Any:
    answer = wire.receive(connection, kind | wire.Failed, timeout_s)
    if isinstance(answer, wire.Failed):
        raise InputError(answer.error)
    return answer
