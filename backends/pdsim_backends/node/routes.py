"""The HTTP bootstrap server of a prefill replica, and its client."""

import asyncio
import http.client
import socket
import socketserver
import threading
from collections.abc import Awaitable, Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

import msgspec

from pdsim.core.messages import Address
from pdsim.core.ports import REFUSED, SILENT
from pdsim_backends.ipc.addresses import family_of
from pdsim_backends.node.host import LoopHost, Pending
from pdsim_backends.node.records import Blocked, HostPort
from pdsim_backends.node.serial_thread import in_thread
from pdsim_backends.requirements import no_port

T = TypeVar("T")

_LARGEST_BODY_BYTES = 4096
_IDLE_CLIENT_S = 10


class RouteServer:
    """It keeps its port while the replica is down, so callers are refused until the restart."""

    def __init__(self, loop: asyncio.AbstractEventLoop, host: str, nodes: list[int]) -> None:
        self._loop = loop
        self._nodes = nodes
        self._server: _Server | None = None
        self._reservation = socket.socket(family_of(host))
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            self._reservation.bind((host, 0))
        except OSError as error:
            self._reservation.close()
            raise no_port(host, error) from error
        self.address: HostPort = self._reservation.getsockname()[:2]

    def start(self, epoch: int) -> None:
        self._server = _Server(self.address, self._nodes, epoch)
        self._loop.add_reader(self._server.fileno(), self._server.handle_request)

    def stop(self) -> None:
        if self._server:
            self._loop.remove_reader(self._server.fileno())
            self._server.server_close()
            self._server = None

    def close(self) -> None:
        self.stop()
        self._reservation.close()


class _Server(ThreadingHTTPServer):
    allow_reuse_port = True
    request_queue_size = 1024
    timeout = 0

    def __init__(self, address: HostPort, nodes: list[int], epoch: int) -> None:
        self.address_family = family_of(address[0])
        self.epoch = epoch
        self.table: dict[int, Address | None] = dict.fromkeys(nodes)
        self.lock = threading.Lock()
        super().__init__(address, _Handler)

    def server_bind(self) -> None:
        """Without the reverse DNS lookup that HTTPServer makes."""
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that gave up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _IDLE_CLIENT_S
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        with self.server.lock:
            addresses = list(self.server.table.values())
        if self.path == "/health":
            self._answer(200, self.server.epoch)
        elif self.path != "/route":
            self._answer(404, "no such path")
        elif None in addresses:
            self._answer(503, "some ranks have yet to register")
        else:
            self._answer(200, addresses)

    def do_PUT(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", ""))
            if self.path != "/route" or not 0 <= length <= _LARGEST_BODY_BYTES:
                raise ValueError("expected PUT /route with one address")
            address = msgspec.json.decode(self.rfile.read(length), type=Address)
            if address.node not in self.server.table or address.epoch != self.server.epoch:
                raise ValueError("the rank is not of this replica")
        except (ValueError, msgspec.DecodeError) as error:
            self._answer(400, str(error))
            return
        with self.server.lock:
            self.server.table[address.node] = address
        self._answer(200, None)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, status: int, value: object) -> None:
        body = msgspec.json.encode(value)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class HttpRoutes:
    def __init__(
        self, host: LoopHost, servers: list[HostPort], own_replica: int, own_address: Address
    ) -> None:
        self._host = host
        self._servers = servers
        self._own_replica = own_replica
        self._own_address = own_address

    def register(self) -> Awaitable[None]:
        def put() -> None:
            body = msgspec.json.encode(self._own_address)
            self._request(self._own_replica, "PUT", "/route", None, body)

        return self._call("route registration", put)

    def lookup(self, replica: int, timeout_ns: int | None) -> Awaitable[tuple[Address, ...] | None]:
        def get() -> tuple[Address, ...] | None:
            try:
                body = self._request(replica, "GET", "/route", timeout_ns)
                return msgspec.json.decode(body, type=tuple[Address, ...])
            except (OSError, http.client.HTTPException, msgspec.DecodeError):
                return None

        return self._call(f"route lookup at prefill{replica}", get)

    def probe(self, replica: int, timeout_ns: int) -> Awaitable[int]:
        def get() -> int:
            try:
                body = self._request(replica, "GET", "/health", timeout_ns)
                return msgspec.json.decode(body, type=int)
            except ConnectionRefusedError:
                return REFUSED
            except (OSError, http.client.HTTPException, msgspec.DecodeError):
                return SILENT

        return self._call(f"health probe of prefill{replica}", get)

    def _call(self, operation: str, call: Callable[[], T]) -> Awaitable[T]:
        return Pending[T](self._host, Blocked(operation)).follow(in_thread("http", call))

    def _request(
        self, replica: int, method: str, path: str, timeout_ns: int | None, body: bytes = b""
    ) -> bytes:
        timeout_s = None if timeout_ns is None else max(timeout_ns, 1) / 1e9
        connection = http.client.HTTPConnection(*self._servers[replica], timeout=timeout_s)
        try:
            connection.request(method, path, body or None)
            response = connection.getresponse()
            if response.status != 200:
                raise http.client.HTTPException(f"{method} {path} gave {response.status}")
            return response.read()
        finally:
            connection.close()
