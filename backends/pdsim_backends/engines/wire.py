"""What pdsim and an engine's worker say to each other."""

from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct, msgpack

from pdsim.core.events import Event
from pdsim.core.result import RequestRecord, Result
from pdsim.scenario.schema import Scenario


class Loaded(Struct, tag=True):
    version: str
    package_dir: str
    is_isolated: bool  # in a network namespace that has loopback alone
    lines_at_import: list[str]  # the watched ones that ran


class Execute(Struct):
    scenario: Scenario
    transport: str
    engine_logs: str | None


class Executed(Struct, tag=True):
    result: Result
    requests: list[RequestRecord]
    events: list[tuple[int, int, Event]]
    # For each watched `file:line` that ran, how many events came before its first few runs.
    lines: dict[str, list[int]]
    cpu_seconds: float


class Failed(Struct, tag=True):
    error: str


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(msgpack.encode(message, enc_hook=list))


def receive(connection: Connection, kind: Any, timeout_s: float | None = None) -> Any:
    """Raises EOFError once the other end has gone."""
    if not connection.poll(timeout_s):
        raise TimeoutError
    return msgpack.decode(connection.recv_bytes(), type=kind)
