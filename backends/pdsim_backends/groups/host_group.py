"""The group port, over shared-memory rings within a host and gloo between hosts."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol, TypeVar

import msgspec

from pdsim.core.batch import Turn
from pdsim.core.messages import Message
from pdsim_backends.groups.order import CollectiveOrder
from pdsim_backends.ipc.channel import Channel
from pdsim_backends.node.host import Abandoned, LoopHost, Pending
from pdsim_backends.node.records import Blocked, Call, Mismatch
from pdsim_backends.node.serial_thread import SerialThread

T = TypeVar("T")

_encode = msgspec.msgpack.Encoder().encode
_decode_messages = msgspec.msgpack.Decoder(list[Message]).decode
_decode_values = msgspec.msgpack.Decoder(list[int]).decode
_decode_turn = msgspec.msgpack.Decoder(Turn | None).decode


class TurnLink(Protocol):
    """Carries a pipeline's turns. None says that the sender has closed."""

    def send(self, to: int, turn: Turn | None) -> None: ...

    def recv(self, source: int) -> Turn | None: ...


class _HostLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def send(self, to: int, turn: Turn | None) -> None:
        self._channel.send(to, _encode(turn))

    def recv(self, source: int) -> Turn | None:
        turn: Turn | None = _decode_turn(self._channel.recv(source))
        return turn


class Alone:
    """A group of one."""

    size = 1
    rank = 0

    async def broadcast(self, tag: str, messages: list[Message]) -> list[Message]:
        return messages

    async def all_reduce_min(self, tag: str, votes: list[int], rids: Sequence[int]) -> list[int]:
        return votes

    async def all_gather(self, tag: str, values: list[int]) -> list[list[int]]:
        return [values]

    def send(self, to: int, turn: Turn, blocking: bool = False) -> Awaitable[None]:
        raise ValueError("a group of one has nobody to send to")

    def recv(self, source: int) -> Awaitable[Turn]:
        raise ValueError("a group of one has nobody to receive from")


class GlooGroup:
    """Serves one run. After `close` on every member, the channel can serve another."""

    def __init__(
        self,
        name: str,
        host: LoopHost,
        channel: Channel,
        nodes: Sequence[int],
        on_mismatch: Callable[[Mismatch], None],
        link: TurnLink | None = None,
    ) -> None:
        self.size = channel.size
        self.rank = channel.rank
        self.order = CollectiveOrder(name, channel, nodes, on_mismatch)
        self._host = host
        self._link = link or _HostLink(channel)
        self._nodes = nodes
        self._collectives = SerialThread(name)
        self._senders: dict[int, SerialThread] = {}
        self._receivers: dict[int, SerialThread] = {}
        self._closed_by: set[int] = set()
        self._point_to_point = itertools.count(1)

    async def broadcast(self, tag: str, messages: list[Message]) -> list[Message]:
        payload = _encode(messages) if self.rank == 0 else b""
        payloads = await self._exchange(self.order.enter("broadcast", (), tag), payload)
        return _decode_messages(payloads[0])

    async def all_reduce_min(self, tag: str, votes: list[int], rids: Sequence[int]) -> list[int]:
        call = self.order.enter("all_reduce", (len(votes),), tag, rids)
        return list(map(min, *await self._exchange(call, bytes(votes))))

    async def all_gather(self, tag: str, values: list[int]) -> list[list[int]]:
        call = self.order.enter("all_gather", (len(values),), tag)
        return list(map(_decode_values, await self._exchange(call, _encode(values))))

    async def send(self, to: int, turn: Turn, blocking: bool = False) -> None:
        # A copy, because its lists may be the engine's own, which go on changing.
        send = partial(self._link.send, to, _decode_turn(_encode(turn)))
        blocked = self._blocked_in("send", to)
        sent = self._submit(self._thread(self._senders, to), blocked, send)
        if blocking:
            await sent

    async def recv(self, source: int) -> Turn:
        blocked = self._blocked_in("recv", source)
        receive = partial(self._receive, source)
        return await self._submit(self._thread(self._receivers, source), blocked, receive)

    def close(self) -> list[Future[None]]:
        closing = [self._collectives.close(self.order.close)]
        for peer in range(self.size):
            if peer != self.rank:
                farewell = partial(self._link.send, peer, None)
                closing.append(self._thread(self._senders, peer).close(farewell))
                closing.append(self._thread(self._receivers, peer).close(partial(self._skip, peer)))
        return closing

    def _blocked_in(self, kind: str, peer: int) -> Blocked:
        return Blocked(kind, (self._nodes[peer],), self.order.name, next(self._point_to_point))

    def _exchange(self, call: Call, payload: bytes) -> Awaitable[list[bytes]]:
        exchange = partial(self.order.exchange, call, payload)
        return self._submit(self._collectives, self.order.blocked_in(call), exchange)

    def _submit(
        self, thread: SerialThread, blocked: Blocked, call: Callable[[], T]
    ) -> Awaitable[T]:
        return Pending[T](self._host, blocked).follow(thread.submit(call))

    def _thread(self, threads: dict[int, SerialThread], peer: int) -> SerialThread:
        if peer not in threads:
            threads[peer] = SerialThread(f"{self.order.name}-{peer}")
        return threads[peer]

    def _receive(self, source: int) -> Turn:
        if source not in self._closed_by:
            if (turn := self._link.recv(source)) is not None:
                return turn
            self._closed_by.add(source)
        raise Abandoned

    def _skip(self, source: int) -> None:
        """Whatever it sent that nobody will read."""
        if source not in self._closed_by:
            while self._link.recv(source) is not None:
                pass
