"""Control messages and the bootstrap servers."""

from collections.abc import Awaitable, Callable

from pdsim.core.messages import Address, Message
from pdsim.core.ports import REFUSED, SILENT
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import DELIVERY, TASK, Future, Kernel, Task, ready, suspend

_TIGHT_LOOP_CALLS = 2000

# A node has made this many calls back to back, since this time.
OnTightLoop = Callable[[int, int, int], None]


class Network:
    def __init__(self, kernel: Kernel, deployment: Deployment, on_tight_loop: OnTightLoop) -> None:
        self.on_tight_loop = on_tight_loop
        link = deployment.scenario.link
        self.kernel = kernel
        self.deployment = deployment
        self.latency_ns = max(1, round(link.latency_us * 1000))
        self.buffer_messages = link.socket_buffer_messages
        self.mailboxes: dict[Address, SimMailbox] = {}  # of the dead too, which never drain
        self.route_tables: dict[int, RouteTable] = {}  # of the prefill replicas that are up


class SimMailbox:
    def __init__(self, network: Network, address: Address, on_arrival: Callable[[], None]) -> None:
        self.address = address
        self._network = network
        self._kernel = network.kernel
        self._on_arrival = on_arrival
        self._inbox: list[Message] = []
        self._unread = 0  # on the wire too
        self._reader: Task | None = None
        self._blocked_senders: list[Future[bool]] = []
        network.mailboxes[address] = self

    def try_send(self, to: Address, message: Message) -> bool:
        target = self._network.mailboxes[to]
        if target._unread >= self._network.buffer_messages:
            return False
        target.accept(message, self.address.node, self.delay_ns(to, message))
        return True

    def delay_ns(self, to: Address, message: Message) -> int:
        return self._network.latency_ns

    async def send(self, to: Address, message: Message, timeout_ns: int | None) -> bool:
        kernel, target = self._kernel, self._network.mailboxes[to]
        started_ns = kernel.now_ns
        while not self.try_send(to, message):
            has_room: Future[bool] = Future(kernel, target)
            target._blocked_senders.append(has_room)
            if timeout_ns is not None:
                left_ns = max(0, started_ns + timeout_ns - kernel.now_ns)
                kernel.call(left_ns, TASK, has_room.resolve, False)
            if not await has_room:
                return False
        return True

    def drain(self) -> list[Message]:
        messages, self._inbox = self._inbox, []
        if messages:
            self._unread -= len(messages)
            while self._blocked_senders:
                self._blocked_senders.pop(0).resolve(True)
        return messages

    def wait(self) -> Awaitable[None]:
        if self._inbox:
            return ready(None)
        self._reader = self._kernel.current
        return suspend()

    def accept(self, message: Message, sender: int, delay_ns: int) -> None:
        self._unread += 1
        self._kernel.call(delay_ns, DELIVERY + sender, self._deliver, message)

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        return "send on a full socket", (self._network.deployment.name(self.address.node),)

    def _deliver(self, message: Message) -> None:
        self._inbox.append(message)
        if reader := self._reader:
            self._reader = None
            reader.wake()
        else:
            self._on_arrival()


class RouteTable:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.addresses: dict[int, Address] = {}


class SimRoutes:
    def __init__(self, network: Network, place: Place, address: Address) -> None:
        self._network = network
        self._place = place
        self._address = address
        # By call and replica: how many in a row, and when the first and the last were answered.
        self._rows: dict[tuple[str, int], tuple[int, int, int]] = {}

    async def register(self) -> None:
        self._network.route_tables[self._place.replica].addresses[self._place.rank] = self._address

    async def lookup(self, replica: int, timeout_ns: int | None) -> tuple[Address, ...] | None:
        if not await self._round_trip(timeout_ns):
            return None
        self._count_call("lookup", replica)
        table = self._network.route_tables.get(replica)
        size = self._network.deployment.layouts["prefill"].world_size
        if table is None or len(table.addresses) < size:
            return None
        return tuple(table.addresses[rank] for rank in range(size))

    async def probe(self, replica: int, timeout_ns: int) -> int:
        if not await self._round_trip(timeout_ns):
            return SILENT
        table = self._network.route_tables.get(replica)
        self._count_call("probe", replica)
        return REFUSED if table is None else table.epoch

    def _count_call(self, call: str, replica: int) -> None:
        network, now_ns = self._network, self._network.kernel.now_ns
        count, first_ns, last_ns = self._rows.get((call, replica), (0, now_ns, now_ns))
        if now_ns - last_ns > 2 * network.latency_ns:
            count, first_ns = 0, now_ns
        self._rows[call, replica] = count + 1, first_ns, now_ns
        if count + 1 == _TIGHT_LOOP_CALLS:
            del self._rows[call, replica]
            network.on_tight_loop(self._address.node, _TIGHT_LOOP_CALLS, first_ns)

    async def _round_trip(self, timeout_ns: int | None) -> bool:
        trip_ns = 2 * self._network.latency_ns
        in_time = timeout_ns is None or trip_ns <= timeout_ns
        await self._network.kernel.sleep(trip_ns if in_time else timeout_ns or 0)
        return in_time
