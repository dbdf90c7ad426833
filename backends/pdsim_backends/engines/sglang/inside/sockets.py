"""ZeroMQ, made to keep step with the gate. Every message still crosses its real socket."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal
from zlib import crc32

import zmq

from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.names import rid_of_room
from pdsim_backends.engines.sglang.wire import Receive, Sent

_ARRIVAL_TIMEOUT_MS = 20_000


def gate_sockets(gate: Gate) -> Counter[str]:
    """Returns the count of messages on their way to each local endpoint.

    A receiver that does not block would find them or not, as the kernel pleased. With the count
    it waits for those that have been sent, and for no others.
    """
    under_way: Counter[str] = Counter()

    class Socket(zmq.Socket[bytes]):
        endpoint = ""
        early: Any = None  # peers' messages that have come in but are not yet due

        def connect(self, addr: str) -> Any:
            self.endpoint = addr
            return super().connect(addr)

        def bind(self, addr: str) -> Any:
            self.endpoint, self.early = addr, {}
            return super().bind(addr)

        def send(self, *args: Any, **kwargs: Any) -> Any:
            if self.endpoint.startswith("ipc://"):
                under_way[self.endpoint] += 1
            return super().send(*args, **kwargs)

        def recv(self, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
            if under_way[self.endpoint]:
                under_way[self.endpoint] -= 1
                flags &= ~zmq.NOBLOCK
            return super().recv(flags, *args, **kwargs)

        def send_multipart(self, msg_parts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            result = super().send_multipart(msg_parts, *args, **kwargs)
            if self.endpoint.startswith("tcp://"):
                gate.tell(Sent(self.endpoint, *_classify(msg_parts), _digest(msg_parts)))
            return result

        def recv_multipart(self, *args: Any, **kwargs: Any) -> Any:
            if not self.endpoint.startswith("tcp://"):
                return super().recv_multipart(*args, **kwargs)
            due = gate.wait(Receive()).digest
            while not self.early.get(due):
                if self.poll(_ARRIVAL_TIMEOUT_MS):
                    frames = super().recv_multipart()
                    self.early.setdefault(_digest(frames), []).append(frames)
                else:  # its sender was killed before it had left
                    due = gate.wait(Receive()).digest
            return self.early[due].pop()

    zmq.Context._socket_class = Socket  # type: ignore[misc]
    return under_way


def _digest(frames: Sequence[bytes]) -> int:
    return crc32(b"|".join(frames))


def _classify(
    frames: Sequence[bytes],
) -> tuple[Literal["register", "destinations", "status", "cancel"], int]:
    """By the names that faults use. An abort's acknowledgement counts as a status."""
    head = frames[0]
    if head.isdigit():
        return "destinations" if len(frames) > 5 else "status", rid_of_room(int(head))
    if head == b"None":
        return "register", -1
    rid = rid_of_room(int(frames[1])) if frames[1].isdigit() else -1
    return "cancel" if head == b"ABORT" else "status", rid
