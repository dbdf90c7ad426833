"""ZeroMQ. pdsim carries each message; in a real run it also crosses its real socket."""

import pickle
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import msgspec
import zmq

from pdsim_backends.engines.inside.hooks import variant
from pdsim_backends.engines.sglang.inside.gate import Gate, Simulated, gate_here
from pdsim_backends.engines.sglang.names import rid_of_room
from pdsim_backends.engines.sglang.wire import Bound, Receive, Sent

_ARRIVAL_TIMEOUT_MS = 20_000
# By the names that faults use. An abort's acknowledgement counts as a status.
_KINDS = {1: "register", 2: "destinations", 3: "status", 4: "cancel", 5: "status", 11: "bootstrap"}


def stand_in() -> ModuleType:
    return variant(zmq, Context=Context, Poller=Poller)


def new_port(gate: Gate) -> int:
    """For a run in memory. A restarted rank does not get its old ports back."""
    sockets = gate.part(_Sockets)
    sockets.ports_taken += 1
    return gate.spec.first_port + sockets.ports_taken


class _Again(zmq.Again, Simulated):
    pass


class _Sockets:
    def __init__(self, gate: Gate) -> None:
        self.bound: dict[str, Socket] = {}
        self.connected: dict[str, Socket] = {}
        self.ports_taken = 0
        self.real: Any = zmq.Context() if gate.spec.is_real else None


class Context:
    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def instance(cls) -> "Context":
        return cls()

    def socket(self, kind: int) -> "Socket":
        return Socket(gate_here(), kind)

    def set(self, *args: Any, **kwargs: Any) -> None:
        pass

    term = destroy = setsockopt = set


class Socket:
    """Those on `ipc://` join a scheduler to its front, which is in the same rank."""

    def __init__(self, gate: Gate, kind: int) -> None:
        if kind not in (zmq.PUSH, zmq.PULL, zmq.PAIR, zmq.DEALER):
            gate.refuse(f"it opened a ZeroMQ socket of type {kind!r}")
        self.on_arrival: Callable[[], None] = lambda: None
        self.closed = False
        self._gate, self._sockets = gate, gate.part(_Sockets)
        self._real = self._sockets.real and self._sockets.real.socket(kind)
        self._endpoint = ""
        self._due: deque[list[bytes]] = deque()
        self._early: list[list[bytes]] = []  # off the real socket, but not yet due

    def bind(self, endpoint: str) -> None:
        if self._real:
            self._real.bind(endpoint)
        self._listen(endpoint)

    def bind_to_random_port(self, address: str) -> int:
        port: int = self._real.bind_to_random_port(address) if self._real else new_port(self._gate)
        self._listen(f"{address}:{port}")
        return port

    def connect(self, endpoint: str) -> None:
        if self._real:
            self._real.connect(endpoint)
        self._endpoint = endpoint
        self._sockets.connected[endpoint] = self

    def setsockopt(self, option: int, value: Any) -> None:
        if self._real:
            self._real.setsockopt(option, value)

    def get_monitor_socket(self, events: int) -> "Socket":
        """It never has news. What is sent to a rank that has died is lost either way."""
        return Socket(self._gate, zmq.PAIR)

    def close(self, linger: int | None = None) -> None:
        self.closed = True  # the real one stays open, for what pdsim has yet to deliver

    def send_multipart(self, parts: Sequence[Any], flags: int = 0, **options: Any) -> None:
        frames = [bytes(part) for part in parts]
        if self._real:
            self._real.send_multipart(frames)
        if self._endpoint.startswith("tcp://"):
            self._gate.tell(Sent(self._endpoint, *self._classify(frames), frames))
        else:
            self._pass_on(frames)

    def _pass_on(self, frames: list[Any]) -> None:
        sockets = self._sockets
        is_bound = sockets.bound.get(self._endpoint) is self
        if peer := (sockets.connected if is_bound else sockets.bound).get(self._endpoint):
            peer._due.append(frames)
            peer.on_arrival()

    def recv_multipart(self, flags: int = 0, **options: Any) -> list[bytes]:
        if not self.poll(0 if flags & zmq.NOBLOCK else None):
            raise _Again
        frames = self._due.popleft()
        while self._real and frames not in self._early:
            if not self._real.poll(_ARRIVAL_TIMEOUT_MS):  # its sender was killed before it had left
                return self.recv_multipart(flags)
            self._early.append(self._real.recv_multipart())
        return self._early.pop(self._early.index(frames)) if self._real else frames

    def poll(self, timeout: int | None = None, flags: int = zmq.POLLIN) -> int:
        if not self._due and self._endpoint.startswith("tcp://"):
            timeout_ns = None if timeout is None else timeout * 1_000_000
            if (resume := self._gate.wait(Receive(self._endpoint, timeout_ns))).ok:
                self._due.append(resume.payloads)
        elif not self._due and timeout != 0:
            self._gate.refuse("its scheduler blocked on its input socket")
        return len(self._due)

    def send(self, data: Any, flags: int = 0, **options: Any) -> None:
        self.send_multipart([data])

    def recv(self, flags: int = 0, **options: Any) -> bytes:
        return self.recv_multipart(flags)[0]

    def send_pyobj(self, value: object, flags: int = 0, **options: Any) -> None:
        if self._real or self._endpoint.startswith("tcp://"):
            self.send(pickle.dumps(value))
        else:  # the front keeps nothing that it sends or is sent, so no copy is needed
            self._pass_on([value])

    def recv_pyobj(self, flags: int = 0) -> Any:
        value = self.recv(flags)
        return pickle.loads(value) if isinstance(value, bytes) else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._gate.refuse(f"it used zmq.Socket.{name}")

    def _listen(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._sockets.bound[endpoint] = self
        self._gate.tell(Bound(endpoint))

    def _classify(self, frames: list[bytes]) -> tuple[str, int]:
        head = frames[0]
        if head[:1] == b"\xff":  # eight bytes of header, then MessagePack
            if not (kind := _KINDS.get(head[3])):
                self._gate.refuse(f"it sent a peer a message of type {head[3]}")
            if kind == "register":
                return kind, -1
            return kind, rid_of_room(msgspec.msgpack.decode(head[8:])[0])
        if len(frames) == 1:
            return "consensus", -1  # between pipeline stages
        if head.isdigit():
            return "destinations" if len(frames) > 5 else "status", rid_of_room(int(head))
        if head == b"None":
            return "register", -1
        rid = rid_of_room(int(frames[1])) if frames[1].isdigit() else -1
        return "cancel" if head == b"ABORT" else "status", rid


class Poller:
    def __init__(self) -> None:
        self._sockets: list[Socket] = []

    def register(self, socket: Socket, flags: int = zmq.POLLIN) -> None:
        self._sockets.append(socket)

    def poll(self, timeout: int | None = None) -> list[tuple[Socket, int]]:
        if len(self._sockets) != 1:
            gate_here().refuse("it polled several sockets at once")
        return [(socket, zmq.POLLIN) for socket in self._sockets if socket.poll(timeout)]
