"""Control messages over ZeroMQ: one PULL socket for each node, and a PUSH socket to each peer."""

from collections.abc import Iterable

import msgspec
import zmq

from pdsim.core.messages import Address, Message
from pdsim_backends.ipc.addresses import url_host
from pdsim_backends.node.host import LoopHost, LoopSignal, Pending
from pdsim_backends.node.records import Blocked
from pdsim_backends.requirements import no_port

_LARGEST_MESSAGE_BYTES = 64 * 2**20
_RETRY_NS = 1_000_000

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class ZmqMailbox:
    """Serves one run. It connects only to the addresses that the launcher gives to `connect`."""

    def __init__(
        self, host: LoopHost, bind_host: str, node: int, epoch: int, buffer_messages: int
    ) -> None:
        self.refused = 0  # malformed messages
        self._host = host
        self._buffer_messages = min(buffer_messages, 2**30)
        self._inbox: list[Message] = []
        self._arrived = LoopSignal(host)
        self._peers: dict[tuple[int, int], zmq.Socket[bytes]] = {}
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in bind_host)
        self._pull = self._context.socket(zmq.PULL)
        self._pull.setsockopt(zmq.MAXMSGSIZE, _LARGEST_MESSAGE_BYTES)
        try:
            self._pull.bind(f"tcp://{url_host(bind_host)}:*")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise no_port(bind_host, error) from error
        self.address = Address(node, epoch, self._pull.getsockopt_string(zmq.LAST_ENDPOINT))
        host.loop.add_reader(self._pull.fileno(), self._receive)
        self._receive()

    def connect(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            push = self._peers[address.node, address.epoch] = self._context.socket(zmq.PUSH)
            push.setsockopt(zmq.SNDHWM, self._buffer_messages)
            push.connect(address.endpoint)

    def try_send(self, to: Address, message: Message) -> bool:
        if push := self._peers.get((to.node, to.epoch)):
            try:
                push.send(_encode(message), zmq.DONTWAIT)
            except zmq.Again:
                return False
        return True

    async def send(self, to: Address, message: Message, timeout_ns: int | None) -> bool:
        host, started_ns = self._host, self._host.now_ns()
        sent = Pending[bool](host, Blocked("send on a full socket", (to.node,)))

        def attempt() -> None:
            if self.try_send(to, message):
                sent.resolve(True)
            elif timeout_ns is not None and host.now_ns() - started_ns >= timeout_ns:
                sent.resolve(False)
            else:
                host.call_later(_RETRY_NS, attempt)

        attempt()
        return await sent

    def drain(self) -> list[Message]:
        self._receive()
        messages, self._inbox = self._inbox, []
        return messages

    async def wait(self) -> None:
        while not self._inbox:
            await self._arrived.wait()

    def put(self, message: Message) -> None:
        """From the world itself."""
        self._inbox.append(message)
        self._arrived.set()
        self._host.wake()

    def close(self) -> None:
        self._host.loop.remove_reader(self._pull.fileno())
        self._peers.clear()
        self._context.destroy()

    def _receive(self) -> None:
        # The descriptor signals edges only, so the socket must be emptied each time.
        while not self._pull.closed and self._pull.getsockopt(zmq.EVENTS):
            try:
                self.put(_decode(self._pull.recv()))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self.refused += 1
