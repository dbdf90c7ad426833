"""Finds an SGLang installation, and keeps one process that has imported it."""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pdsim.core import errors
from pdsim.core.errors import InputError
from pdsim.scenario.sglang import RELEASES
from pdsim_backends.engines.sglang.wire import (
    Channel,
    FindPort,
    Fork,
    Imported,
    Kill,
    Order,
    RankSpec,
)

_PDSIM = Path(errors.__file__).parents[1]
_IMPORT_TIMEOUT_S = 600
_ENVIRONMENT = {
    # Without these SGLang finds its address by way of a public one, and asks the model hub.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "*",
    # A process may fork only while it has one thread and no device.
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_RUST_BUILD_MODE": "never",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling SGLang and torch anew costs half a minute
}


def find_python(given: str | None, scheduler: str) -> str:
    """By default, that of the release which the scenario's scheduler models."""
    if given:
        if found := shutil.which(given):
            return os.path.abspath(found)
        raise InputError(
            f"--sglang-python: {given} is no program; give an environment's bin/python"
        )
    release = RELEASES.get(scheduler, next(iter(RELEASES.values())))
    for folder in (Path.cwd(), *Path.cwd().parents, _PDSIM.parent):
        if (python := folder / f".venv-sglang-{release}/bin/python").exists():
            return str(python)
    if find_spec("sglang"):
        return sys.executable
    raise InputError(
        f"SGLang {release} is not installed; run `make sglang` in a pdsim checkout, "
        "or give the Python of your own SGLang with --sglang-python"
    )


def log_tail(log: Path, lines: int = 12) -> str:
    text = log.read_text(errors="replace") if log.exists() else ""
    return "\n".join(text.splitlines()[-lines:]) or "it left no output"


class Installation:
    """Its process ends when this one does, and takes any ranks with it."""

    def __init__(self, python: str) -> None:
        self.python = python
        self.is_vetted = False
        self._owner = os.getpid()
        self._scratch = Path(tempfile.mkdtemp(prefix="pdsim-sglang-"))
        ours, theirs = socket.socketpair()
        script, log = Path(__file__).with_name("inside") / "main.py", self._scratch / "import.log"
        arguments = [str(theirs.fileno()), str(_PDSIM)]
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [python, "-P", str(script), *arguments],
                env=os.environ | _ENVIRONMENT | {"TMPDIR": str(self._scratch)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        ours.settimeout(_IMPORT_TIMEOUT_S)
        self._channel: Channel[Any] = Channel(ours, Imported | int)
        atexit.register(self.close)
        try:
            imported: Imported = self._channel.receive()
        except (EOFError, OSError):
            raise InputError(
                f"{python} could not import SGLang's scheduler; it needs Python 3.11 or later, "
                f"SGLang, msgspec and Mooncake (with libibverbs):\n{log_tail(log)}"
            ) from None
        self.version, self.is_isolated = imported.version, imported.isolated

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, spec: RankSpec) -> int:
        return self._ask(Fork(spec))

    def kill(self, pid: int) -> int:
        """Returns its exit status."""
        return self._ask(Kill(pid))

    def find_port(self) -> int:
        return self._ask(FindPort())

    def close(self) -> None:
        if self._owner == os.getpid():
            self._channel.close()
            self._process.kill()  # the kernel then kills the ranks, as SGLang has asked it to
            self._process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _ask(self, order: Order) -> int:
        try:
            self._channel.send(order)
            answer: int = self._channel.receive()
        except BaseException:
            self.close()  # an answer may be left unread, to be taken for the next one's
            raise
        return answer


_OPEN: dict[str, Installation] = {}


def open_installation(python: str) -> Installation:
    if python not in _OPEN or not _OPEN[python].is_usable:
        _OPEN[python] = Installation(python)
    return _OPEN[python]
