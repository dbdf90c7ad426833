"""ZeroMQ in memory, as far as the connector's handshake uses it."""

from collections import deque
from typing import Any

import zmq

from pdsim.core.keys import ns_from_s
from pdsim_backends.engines.vllm.inside.network import Network, News
from pdsim_backends.engines.vllm.inside.process import here
from pdsim_backends.engines.vllm.life_cycle import HANDSHAKE


class Context:
    def socket(self, kind: int) -> "Socket":
        if kind not in (zmq.ROUTER, zmq.REQ):
            raise here().part(Network).refuse(f"a ZeroMQ socket of type {kind!r}")
        return Socket()

    def destroy(self, linger: int | None = None) -> None:
        pass


class Socket:
    def __init__(self) -> None:
        self.process = here()
        self._network = self.process.part(Network)
        self._inbox: deque[list[Any]] = deque()
        self._arrived = self.process.host.signal("a handshake")
        self._timeout_s: float | None = None
        self._port = 0
        self._is_listening = False

    def setsockopt(self, option: int, value: int) -> None:
        if option == zmq.RCVTIMEO:
            self._timeout_s = value / 1000

    def bind(self, path: str) -> None:
        self._is_listening = True
        self._network.listeners[_port_of(path)] = self

    def connect(self, path: str) -> None:
        self._port = _port_of(path)

    def send(self, message: bytes) -> None:
        """A question. If it does not get through, no answer comes."""
        process, listener = self.process, self._network.listeners[self._port]
        timeout_ns = ns_from_s(self._timeout_s or 3600)
        if process.block(process.ports.routes.lookup(listener.process.place.replica, timeout_ns)):
            listener = self._network.listeners[self._port]
            rid = process.part(News).latest_rid
            self._network.send(
                process,
                listener.process,
                HANDSHAKE,
                rid,
                lambda: listener.put([self, b"", message]),
            )

    def send_multipart(self, frames: list[Any]) -> None:
        asker, _, *answer = frames
        asker.put(answer)

    def recv_multipart(self) -> list[Any]:
        # A listener times out only to see whether it should stop.
        timeout_s = None if self._is_listening else self._timeout_s
        while not self._inbox and self.process.wait(self._arrived, timeout_s):
            pass
        self.process.part(News).tell()
        if not self._inbox:
            raise zmq.Again
        return self._inbox.popleft()

    def put(self, frames: list[Any]) -> None:
        self._inbox.append(frames)
        self._arrived.set()

    def __getattr__(self, name: str) -> Any:
        raise self._network.refuse(f"it used a ZeroMQ socket's {name}")


def _port_of(path: str) -> int:
    return int(path.rpartition(":")[2])
