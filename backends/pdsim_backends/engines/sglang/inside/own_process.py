"""A rank in a fresh process of its own, over real sockets, gloo, HTTP and transfer engine."""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pdsim_backends.engines import wire as channel
from pdsim_backends.engines.sglang.inside.gate import watch_for_runaways
from pdsim_backends.engines.sglang.inside.libraries.clock import EPOCH_S
from pdsim_backends.engines.sglang.inside.rank import new_rank
from pdsim_backends.engines.sglang.wire import (
    SCHEDULER_THREAD,
    RankDiedError,
    RankSpec,
    Report,
    Resume,
)

_STEP_TIMEOUT_S = 180
# Below the ports that the kernel hands out, and above Mooncake's.
_BOOTSTRAP_PORTS = range(20000, 30000)


class RankProcess:
    """It starts at once, side by side with the others; its first step waits until it is up."""

    def __init__(self, spec: RankSpec, log: Path) -> None:
        self._log = log
        self._connection, theirs = Pipe()
        self._has_started = False
        self.pid: int | None = os.fork()
        if not self.pid:
            try:
                self._connection.close()
                _serve(spec, theirs, log)
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        theirs.close()

    def step(self, resume: Resume) -> Report:
        try:
            if self._has_started:
                channel.send(self._connection, resume)
            self._has_started = True
            report: Report = channel.receive(self._connection, Report, _STEP_TIMEOUT_S)
        except (EOFError, ConnectionError):
            last_lines = self._log.read_text(errors="replace").splitlines()[-3:]
            raise RankDiedError(f"with status {self._end()}: " + "\n".join(last_lines)) from None
        return report

    def kill(self) -> None:
        self._end()

    def _end(self) -> int | None:
        pid, self.pid = self.pid, None
        self._connection.close()
        if not pid:
            return None
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(spec: RankSpec, connection: Connection, log: Path) -> None:
    tempfile.tempdir = spec.folder
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    gate, make_record = new_rank(spec, {}), logging.getLogRecordFactory()

    def stamped(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.created, record.msecs = EPOCH_S + gate.now_ns / 1e9, gate.now_ns // 10**6 % 1000
        return record

    logging.disable(logging.NOTSET)
    logging.setLogRecordFactory(stamped)
    logging.Formatter.converter = time.gmtime
    watch_for_runaways()
    resume = Resume(SCHEDULER_THREAD, spec.started_ns)
    while True:
        channel.send(connection, gate.step(resume))
        resume = channel.receive(connection, Resume)


def free_ports(count: int) -> list[int]:
    first, ports = os.getpid() * 97 % len(_BOOTSTRAP_PORTS), list[int]()
    for port in [*_BOOTSTRAP_PORTS[first:], *_BOOTSTRAP_PORTS[:first]]:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if len(ports := [*ports, port]) == count:
            break
    return ports
