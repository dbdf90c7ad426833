"""A rank's connection to the launcher. The rank ends when the connection does."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec
import torch

from pdsim.core.events import Event
from pdsim_backends import wire
from pdsim_backends.node.records import HostPort
from pdsim_backends.node.work import BusyTracker

_FLUSH_INTERVAL_S = 0.01


class Uplink:
    def __init__(self, launcher: HostPort, token: str, process: int, use_gpu: bool) -> None:
        self._socket = socket.create_connection(launcher)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        self._lock = threading.RLock()
        self._events: list[msgspec.Raw] = []
        self._origin_ns: int | None = None
        self.work = BusyTracker()
        self.host: str = self._socket.getsockname()[0]
        hello = wire.Hello(token, process, _survey(self.host, use_gpu))
        before_ns = time.monotonic_ns()
        self.send(hello)
        welcome = self.receive()
        after_ns = time.monotonic_ns()
        assert isinstance(welcome, wire.Welcome)
        same_clock = before_ns <= welcome.clock_ns <= after_ns
        self._ahead_ns = 0 if same_clock else (before_ns + after_ns) // 2 - welcome.clock_ns

    def listen(self, obey: Callable[[wire.Command], None]) -> None:
        """On threads of their own, so that the launcher hears from a rank that is stuck."""

        def read() -> None:
            while True:
                obey(self.receive())

        def flush() -> None:
            while True:
                time.sleep(_FLUSH_INTERVAL_S)
                self.flush()

        for loop in (read, flush):
            threading.Thread(target=loop, name=f"uplink-{loop.__name__}", daemon=True).start()

    def receive(self) -> wire.Command:
        try:
            header = self._reader.read(wire.LENGTH.size)
        except OSError:
            header = b""
        if len(header) < wire.LENGTH.size:
            leave()
        command: wire.Command = wire.decode_command(self._reader.read(*wire.LENGTH.unpack(header)))
        return command

    def send(self, report: wire.Report) -> None:
        with self._lock:
            try:
                self._socket.sendall(wire.encode(report))
            except OSError:
                leave()

    def begin_run(self, launcher_origin_ns: int) -> int:
        """Gives the run's start on this machine's clock."""
        self._origin_ns = launcher_origin_ns + self._ahead_ns
        return self._origin_ns

    def end_run(self) -> None:
        with self._lock:
            self.flush()
            self._origin_ns = None

    def emit(self, event: Event) -> None:
        with self._lock:
            if self._origin_ns is not None:
                self._events.append(wire.encode_event(time.monotonic_ns() - self._origin_ns, event))

    def flush(self) -> None:
        with self._lock:
            if self._origin_ns is not None:
                events, self._events = self._events, []
                self.send(
                    wire.Events(time.monotonic_ns() - self._origin_ns, events, self.work.look())
                )

    def die(self) -> None:
        """The lock is never released, so nothing that the launcher has not heard of can follow."""
        with self._lock:
            self.flush()
            os.kill(os.getpid(), signal.SIGKILL)


def leave(status: int = 0) -> NoReturn:
    """Without the interpreter's clean-up, in which process groups wait for peers that are gone."""
    os._exit(status)


def _survey(host: str, use_gpu: bool) -> wire.Machine:
    count = torch.cuda.device_count() if use_gpu and torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    affinity = getattr(os, "sched_getaffinity", None)
    return wire.Machine(
        host=host,
        name=socket.gethostname(),
        cores=len(affinity(0)) if affinity else os.cpu_count() or 1,
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        gpus=tuple((gpu.name, gpu.total_memory) for gpu in gpus),
    )
