"""What passes between the engines of one run. The scenario's faults act on all of it."""

import re
from collections.abc import Callable
from typing import Any

from pdsim.core.errors import InputError
from pdsim.core.keys import Role
from pdsim.core.messages import Note
from pdsim.core.request import Request
from pdsim_backends.engines.vllm.inside.process import Process

_REQUEST_ID = re.compile(r"cmpl-(\d+)-")


def request_id(rid: int, role: Role) -> str:
    """Each API server makes its own."""
    return f"cmpl-{rid}-{role}"


def rids_in(text: str) -> list[int]:
    return [int(number) for number in _REQUEST_ID.findall(text)]


class Network:
    def __init__(self, is_real: bool) -> None:
        self.is_real = is_real  # whether NIXL itself moves the bytes
        self.requests: dict[int, Request] = {}
        self.transfer_params: dict[int, str] = {}  # the JSON that the router carries to decode
        self.reached_decode: dict[int, int] = {}  # when
        self.notified_ns: dict[int, int] = {}  # when prefill last heard that a request was read
        self.agents: dict[str, Any] = {}
        self.listeners: dict[int, Any] = {}  # by port
        self.alive: set[Process] = set()
        self.unsupported: str | None = None
        self._deliveries: list[Callable[[], None]] = []

    def send(
        self, sender: Process, to: Process, name: str, rid: int, deliver: Callable[[], None]
    ) -> None:
        mailbox = sender.ports.mailbox
        note = Note(name, rid, mailbox.address, (len(self._deliveries),))
        self._deliveries.append(deliver)
        mailbox.try_send(to.ports.mailbox.address, note)

    def deliver(self, note: Note) -> None:
        self._deliveries[note.values[0]]()

    def refuse(self, what: str) -> InputError:
        """It is noted as well as raised, since vLLM may swallow the exception."""
        self.unsupported = f"this vLLM needs more than pdsim's stand-ins give it: {what}"
        return InputError(self.unsupported)


class News:
    """Wakes a replica's polling loops, which oversleep while nothing happens."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []
        self.latest_rid = -1

    def tell(self) -> None:
        for listener in self.listeners:
            listener()
