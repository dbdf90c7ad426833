"""The launcher's end of each rank's connection."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec

from pdsim.core.errors import InputError
from pdsim_backends import wire
from pdsim_backends.node.records import HostPort
from pdsim_backends.requirements import no_port

T = TypeVar("T")
R = TypeVar("R", bound=wire.Frame)

# What a rank says unasked; None when it has gone.
Notification = wire.Events | wire.Trigger | wire.Diverged | wire.GaveUp | wire.Failed | None

_LARGEST_HELLO_BYTES = 65536


class RankLost(Exception):
    """A rank died or failed, for a reason other than bad input."""

    def __init__(self, rank: "RankProcess", traceback: str = "") -> None:
        super().__init__(traceback or f"process {rank.number} has gone")
        self.rank = rank
        self.traceback = traceback


class RankProcess:
    def __init__(
        self, hello: wire.Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.number = hello.process
        self.machine = hello.machine
        self.node = 0
        self.assignment: wire.RankAssignment | None = None
        self.gone = asyncio.Event()
        self.on_notification: Callable[[RankProcess, Notification], None] = (
            lambda rank, notification: None
        )
        self._writer = writer
        self._answers: asyncio.Queue[wire.Report | None] = asyncio.Queue()
        self._reading = asyncio.create_task(self._read(reader))

    def send(self, command: wire.Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(command))

    async def ask(self, command: wire.Command, kind: type[R]) -> R:
        self.send(command)
        return await self.expect(kind)

    async def expect(self, kind: type[R]) -> R:
        """Late answers to earlier questions are passed over."""
        while not isinstance(answer := await self._answers.get(), kind):
            if answer is None:
                self._answers.put_nowait(None)
                raise RankLost(self)
            if isinstance(answer, wire.Failed):
                raise (
                    InputError(answer.message)
                    if answer.bad_input
                    else RankLost(self, answer.message)
                )
        return answer

    def hang_up(self) -> None:
        self.on_notification = lambda rank, notification: None
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while report := await _read_report(reader):
                if isinstance(
                    report, wire.Events | wire.Trigger | wire.Diverged | wire.GaveUp | wire.Failed
                ):
                    self.on_notification(self, report)
                if not isinstance(report, wire.Events | wire.Trigger | wire.Diverged | wire.GaveUp):
                    self._answers.put_nowait(report)
        finally:
            self._writer.close()
            self._answers.put_nowait(None)
            self.gone.set()
            self.on_notification(self, None)


class Rendezvous:
    """Where ranks join. A caller without the token is sent away."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        self.address: HostPort = ("", 0)
        self.arrived: dict[int, RankProcess] = {}
        self._server: asyncio.Server | None = None

    async def open(self, host: str) -> None:
        try:
            self._server = await asyncio.start_server(self._greet, host, 0)
        except OSError as error:
            raise no_port(host, error) from error
        self.address = self._server.sockets[0].getsockname()[:2]

    def close(self) -> None:
        for rank in self.arrived.values():
            rank.hang_up()
        if self._server:
            self._server.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            hello = await _read_report(reader, _LARGEST_HELLO_BYTES)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            hello = None
        if isinstance(hello, wire.Hello) and hmac.compare_digest(
            hello.token.encode(), self.token.encode()
        ):
            rank = self.arrived[hello.process] = RankProcess(hello, reader, writer)
            rank.send(wire.Welcome(time.monotonic_ns()))
        else:
            writer.close()


async def all_of(steps: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure ends the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _read_report(reader: asyncio.StreamReader, most_bytes: int = 2**32) -> wire.Report | None:
    try:
        (length,) = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
        if length > most_bytes:
            return None
        report: wire.Report = wire.decode_report(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError):
        return None
    return report
