"""An engine's HTTP server and tokeniser, which stand between the router and each scheduler."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

from pdsim.core.messages import Address, Generate, LegEnded, Message
from pdsim.scenario.engines import Engine
from pdsim.scenario.hardware import engine_of
from pdsim.scenario.topology import ROUTER
from pdsim.sim.network import Network, SimMailbox

# Past this many, an engine sends several tokens in a chunk, or the requests are only queued.
_MOST_STREAMS = 256


class _Server(Struct):
    free_ns: int = 0  # of its tokeniser
    due_ns: int = 0  # of the last message to its scheduler
    streams: int = 0


class FrontEnds(SimMailbox):
    """The router's mailbox. What it sends to one scheduler stays in order.

    The way back, through the detokeniser, is charged on the way in.
    """

    def __init__(
        self, network: Network, engine: Engine, on_busy: Callable[[int, int], None]
    ) -> None:
        super().__init__(network, Address(ROUTER), lambda: None)
        scale = engine.host_factor * network.deployment.scenario.cost_scale.prefill
        self._token_ns = engine.tokenize_us * 1e3 * scale
        self._stream_ns = engine.stream_us * 1e3 * scale
        self._http_ns = round(engine.http_ms * 1e6 * scale) + network.latency_ns
        self._on_busy = on_busy
        self._first_decode_node = network.deployment.replica("decode", 0)[0].node
        self._servers: defaultdict[Address, _Server] = defaultdict(_Server)
        self._streaming: dict[int, _Server] = {}  # by rid

    def delay_ns(self, to: Address, message: Message) -> int:
        now_ns, server = self._kernel.now_ns, self._servers[to]
        due_ns = now_ns + self._http_ns
        if isinstance(message, Generate):
            tokenise_ns = round(message.request.input_tokens * self._token_ns)
            server.free_ns = max(now_ns, server.free_ns) + tokenise_ns
            streams = min(server.streams, _MOST_STREAMS)
            due_ns = server.free_ns + self._http_ns + round(streams * self._stream_ns)
            self._on_busy(now_ns, due_ns)
            if to.node >= self._first_decode_node:
                self._streaming[message.rid] = server
                server.streams += 1
        server.due_ns = max(due_ns, server.due_ns)
        return server.due_ns - now_ns

    def accept(self, message: Message, sender: int, delay_ns: int) -> None:
        if (
            isinstance(message, LegEnded)
            and message.role == "decode"
            and (server := self._streaming.pop(message.rid, None))
        ):
            server.streams -= 1
        super().accept(message, sender, delay_ns)


def router_mailbox(network: Network, on_busy: Callable[[int, int], None]) -> SimMailbox:
    deployment = network.deployment
    engine = engine_of(deployment.scenario, deployment.hardware, deployment.model)
    if engine and not deployment.scenario.timing:
        return FrontEnds(network, engine, on_busy)
    return SimMailbox(network, Address(ROUTER), lambda: None)
