"""Late, lost and repeated messages, full sockets and partitions, at the sender."""

from collections import deque
from collections.abc import Awaitable

from pdsim.core.events import FaultStarted, Reached
from pdsim.core.keys import ns_from_ms
from pdsim.core.messages import Address, Generate, LegEnded, Message, Note
from pdsim.core.ports import NodePorts
from pdsim.faults.schedule import Schedule, is_about, matches
from pdsim.scenario import faults
from pdsim.scenario.topology import ROUTER, Place

KINDS = (
    faults.DelayLeg,
    faults.LoseLeg,
    faults.RefuseLeg,
    faults.MessageFault,
    faults.FullSocket,
    faults.Partition,
)


def message_name(message: Message) -> str:
    return message.name if isinstance(message, Note) else type(message).__name__.lower()


class FaultyMailbox:
    def __init__(self, schedule: Schedule, place: Place | None, ports: NodePorts) -> None:
        self.address = ports.mailbox.address
        self._schedule = schedule
        self._place = place  # None for the router
        self._ports = ports
        self._spent: set[int] = set()
        self._held: dict[Address, deque[tuple[int, Message]]] = {}

    def drain(self) -> list[Message]:
        return self._ports.mailbox.drain()

    def wait(self) -> Awaitable[None]:
        return self._ports.mailbox.wait()

    def try_send(self, to: Address, message: Message) -> bool:
        if self._full_ns(to):
            return False
        return self._intercept(to, message) or self._ports.mailbox.try_send(to, message)

    async def send(self, to: Address, message: Message, timeout_ns: int | None) -> bool:
        while full_ns := self._full_ns(to):
            if timeout_ns is not None and timeout_ns < full_ns:
                await self._ports.host.sleep(timeout_ns)
                return False
            await self._ports.host.sleep(full_ns)
            timeout_ns = timeout_ns and timeout_ns - full_ns
        return self._intercept(to, message) or await self._ports.mailbox.send(
            to, message, timeout_ns
        )

    def _full_ns(self, to: Address) -> int:
        if self._place is None or to.node == ROUTER:
            return 0
        target = self._schedule.deployment.place(to.node)
        return self._schedule.time_left_ns(faults.FullSocket, target, self._ports.host.now_ns())

    def _intercept(self, to: Address, message: Message) -> bool:
        """Whether a fault has taken charge of the message."""
        if to.node == ROUTER:
            return False
        schedule, now_ns = self._schedule, self._ports.host.now_ns()
        target, rid = schedule.deployment.place(to.node), getattr(message, "rid", -1)
        if isinstance(message, Generate) and self._intercept_leg(to, target, message, now_ns):
            return True
        delay_ns = schedule.cut_off_ns(self._place, target, now_ns) if self._place else 0
        for index, fault in schedule.started(faults.MessageFault, now_ns):
            if not (
                fault.message == message_name(message)
                and any(is_about(fault.request, each) for each in getattr(message, "rids", [rid]))
                and matches(fault.rank, target.rank)
            ):
                continue
            if isinstance(fault, faults.DelayMessage):
                delay_ns += ns_from_ms(fault.by_ms)
                self._ports.emit(FaultStarted(index, delay_ns, rid))
            elif index not in self._spent and to != self.address:  # which crosses no network
                self._spent.add(index)
                if not isinstance(fault, faults.DuplicateMessage):
                    self._ports.emit(FaultStarted(index, 0, rid))
                    return True
                again_ns = delay_ns + ns_from_ms(fault.by_ms)
                self._ports.emit(FaultStarted(index, again_ns, rid))
                self._ports.host.spawn("fault", self._repeat(to, message, again_ns))
        if to not in self._held:
            if not delay_ns:
                return False
            self._held[to] = deque()
            self._ports.host.spawn("fault", self._release(to))
        self._held[to].append((now_ns + delay_ns, message))
        return True

    def _intercept_leg(self, to: Address, target: Place, leg: Generate, now_ns: int) -> bool:
        for index, loss in self._schedule.started(faults.LoseLeg, now_ns):
            if loss.role == target.role and is_about(loss.request, leg.rid):
                self._ports.emit(FaultStarted(index, 0, leg.rid))
                return True
        for index, refusal in self._schedule.started(faults.RefuseLeg, now_ns):
            if refusal.role == target.role and is_about(refusal.request, leg.rid):
                self._ports.emit(FaultStarted(index, ns_from_ms(refusal.by_ms), leg.rid))
                ended = LegEnded(leg.rid, target.role, "failed", "the server refused the request")
                answer = self._send_late(self.address, ended, ns_from_ms(refusal.by_ms))
                self._ports.host.spawn("fault", answer)
                return True
        for index, delay in self._schedule.started(faults.DelayLeg, now_ns):
            if delay.role == target.role and is_about(delay.request, leg.rid):
                self._ports.emit(FaultStarted(index, ns_from_ms(delay.by_ms), leg.rid))
                self._ports.host.spawn("fault", self._send_late(to, leg, ns_from_ms(delay.by_ms)))
                return True
        return False

    async def _send_late(self, to: Address, leg: Generate | LegEnded, delay_ns: int) -> None:
        # Each leg is an HTTP call of its own, so later ones and even its abort overtake it.
        await self._ports.host.sleep(delay_ns)
        await self._deliver(to, leg)

    async def _repeat(self, to: Address, message: Message, delay_ns: int) -> None:
        await self._ports.host.sleep(delay_ns)
        if to in self._held:  # perhaps the first is still among these
            self._held[to].append((0, message))
        else:
            await self._deliver(to, message)

    async def _release(self, to: Address) -> None:
        held = self._held[to]
        while held:
            due_ns, message = held[0]
            if (wait_ns := due_ns - self._ports.host.now_ns()) > 0:
                await self._ports.host.sleep(wait_ns)
            await self._deliver(to, message)
            held.popleft()
        del self._held[to]

    async def _deliver(self, to: Address, message: Message) -> None:
        """The sender took it for sent, so only this can tell the judge that it must wait."""
        if not self._ports.mailbox.try_send(to, message):
            self._ports.emit(Reached("socket_full"))
            await self._ports.mailbox.send(to, message, None)
