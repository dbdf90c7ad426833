"""Starts ranks by forking one process that has imported torch, and answers for their end.

If the launcher dies, however it dies, the server's input closes. It then kills every rank and
removes their folder.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from pdsim.core.errors import InputError
from pdsim_backends.node.serial_thread import in_thread
from pdsim_backends.requirements import INSTALL_REAL

_LOG_LINES = 12


class Forkserver:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pdsim-"))
        # A fork copies no threads, so the server must start none.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=sys.__stderr__,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the launcher alone
        )
        self._preloaded = in_thread("forkserver", self._read)

    async def started(self) -> None:
        while not self._preloaded.done():
            await asyncio.sleep(0.01)
        if error := self._preloaded.result():
            raise InputError(f"a rank cannot start ({error}); run {INSTALL_REAL}")

    def fork(self, process: int, arguments: dict[str, Any]) -> None:
        self._ask("fork", process, arguments)

    def status(self, process: int) -> int | None:
        """None while it runs; a signal is negative."""
        status: int | None = self._ask("status", process)
        return status

    def kill(self, processes: list[int]) -> None:
        """Returns once they are gone."""
        self._ask("kill", processes)

    def pid(self, process: int) -> int:
        pid: int = self._ask("pid", process)
        return pid

    def log(self, process: int) -> list[str]:
        """The last of what its libraries printed."""
        try:
            text = (self.folder / f"{process}.log").read_text(errors="replace")
        except OSError:
            return []
        return text.splitlines()[-_LOG_LINES:]

    def close(self) -> None:
        assert self._server.stdin and self._server.stdout
        if not self._preloaded.done():
            self._server.kill()
        with contextlib.suppress(OSError):
            self._server.stdin.close()
        self._server.wait()
        self._server.stdout.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, *request: Any) -> Any:
        assert self._server.stdin
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self._server.stdin.flush()
        return self._read()

    def _read(self) -> Any:
        assert self._server.stdout
        if line := self._server.stdout.readline():
            return json.loads(line)
        raise InputError("the process that starts ranks has died; is the machine out of memory?")


class _Server:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._pids: dict[int, int] = {}  # not yet reaped, so each is still that rank's
        self._statuses: dict[int, int] = {}

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            self._answer(_preload())
            for line in sys.stdin:
                name, *arguments = json.loads(line)
                self._answer(getattr(self, name)(*arguments))
        finally:
            self.kill(list(self._pids))
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(0)

    def fork(self, process: int, arguments: dict[str, Any]) -> None:
        if pid := os.fork():
            self._pids[process] = pid
            return
        try:
            from pdsim_backends.worker.main import serve

            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._answers.close()
            self._redirect(process)
            serve(tuple(arguments.pop("launcher")), process=process, **arguments)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)

    def status(self, process: int) -> int | None:
        self._reap(process, os.WNOHANG)
        return self._statuses.get(process)

    def kill(self, processes: list[int]) -> None:
        for process in self._pids.keys() & processes:
            os.kill(self._pids[process], signal.SIGKILL)
        for process in processes:
            self._reap(process, 0)

    def pid(self, process: int) -> int:
        return self._pids[process]

    def _reap(self, process: int, flags: int) -> None:
        if process in self._pids:
            pid, status = os.waitpid(self._pids[process], flags)
            if pid:
                del self._pids[process]
                self._statuses[process] = os.waitstatus_to_exitcode(status)

    def _redirect(self, process: int) -> None:
        """A patch's prints reach the user. What gloo, NCCL and Mooncake say goes to a file."""
        sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        log = os.open(self._folder / f"{process}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)

    def _answer(self, value: object) -> None:
        print(json.dumps(value), file=self._answers, flush=True)


def _preload() -> str | None:
    try:
        import pdsim_backends.worker.main  # noqa: F401
    except (ImportError, OSError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    _Server(Path(sys.argv[1])).serve()
