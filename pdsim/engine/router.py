"""The router: it posts each request to one prefill and one decode replica, and answers for it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import ClassVar, Literal

from pdsim.core.events import ControlAnswered, ControlSent, ReplicaRestarted, Resolved, Submitted
from pdsim.core.keys import ROLES, Role, ns_from_s
from pdsim.core.messages import (
    Abort,
    Address,
    Control,
    ControlDone,
    Generate,
    Inquire,
    LegEnded,
    Message,
    Note,
    Outcome,
    ReplicaDown,
    ReplicaUp,
)
from pdsim.core.ports import NodePorts
from pdsim.core.request import Request, request_of, sample_rid
from pdsim.engine.courier import Courier
from pdsim.engine.parts import LegOrder, Part, Parts
from pdsim.engine.policy import Policy
from pdsim.engine.transfer.pairs import pair_of
from pdsim.scenario.deployment import Deployment


@dataclass(slots=True)
class Leg:
    replica: int
    leader: Address
    was_inquired: bool = False


class Router(Part):
    request_tables: ClassVar[tuple[str, ...]] = ("legs", "samples", "_Router__later_legs")

    def __init__(self, deployment: Deployment, ports: NodePorts, parts: Parts) -> None:
        self.deployment = deployment
        self.ports = ports
        self.courier = parts.make(Courier, ports)
        self.policies = {role: parts.make(Policy, deployment.scenario, role) for role in ROLES}
        self.ranks: dict[Role, dict[int, tuple[Address, ...]]] = {role: {} for role in ROLES}
        self.loads: dict[Role, dict[int, int]] = {role: {} for role in ROLES}
        self.legs: dict[int, dict[Role, Leg]] = {}  # the open legs of each unresolved sample
        self.samples: dict[int, list[int]] = {}  # the unresolved rids of each request
        self.on_request_end: Callable[[int], None] | None = None
        self.__leg_order = pair_of(parts, deployment.scenario).leg_order
        self.__later_legs: dict[int, tuple[Generate, LegOrder]] = {}
        self.__dp_turns: dict[tuple[Role, int], int] = {}
        self.__last_look_ns: int | None = None  # of the leg watch, while it rests
        self.__rooms = count(1)
        self.__controls = count()

    async def run(self) -> None:
        self.ports.host.spawn("leg watch", self.watch_legs())
        while True:
            await self.ports.mailbox.wait()
            self.read_inbox()

    async def watch_legs(self) -> None:
        """If one leg is lost, the other times out. If all are, only the router can notice."""
        await self.__watch_legs(self.ports.host.now_ns())

    async def __watch_legs(self, last_ns: int) -> None:
        host, interval_ns = self.ports.host, ns_from_s(self.deployment.scenario.timeouts.waiting_s)
        since_look_ns = (host.now_ns() - last_ns) % interval_ns
        unheard: set[tuple[int, Role]] = set()
        while True:
            await host.sleep(interval_ns - since_look_ns)
            since_look_ns = 0
            if not self.legs:
                self.__last_look_ns = host.now_ns()
                return
            together = len(self.leg_order()[0])
            all_open = [
                (rid, [*legs][-1]) for rid, legs in self.legs.items() if len(legs) >= together
            ]
            for rid, role in all_open:
                if (rid, role) in unheard:
                    leg = self.legs[rid][role]
                    leg.was_inquired = True
                    self.courier.post(leg.leader, Inquire(rid))
            unheard = set(all_open)

    def read_inbox(self) -> None:
        for message in self.ports.mailbox.drain():
            self.handle(message)

    def handle(self, message: Message) -> None:
        if isinstance(message, LegEnded):
            if leg := self.close_leg(message.rid, message.role):
                if leg.was_inquired and message.outcome == "failed":
                    # A leg that was given up as lost may have been just behind the question.
                    self.abort_leg(message.rid, message.role, leg)
                self.on_leg_ended(message)
        elif isinstance(message, ReplicaUp):
            self.on_replica_up(message)
        elif isinstance(message, ReplicaDown):
            self.on_replica_down(message)
        elif isinstance(message, ControlDone):
            self.ports.emit(ControlAnswered(message.id, message.ok))
        elif isinstance(message, Note):
            self.on_note(message)

    # What a client may do

    def submit(self, request: Request) -> None:
        self.ports.emit(Submitted(request))
        if (last_ns := self.__last_look_ns) is not None:
            self.__last_look_ns = None
            self.ports.host.spawn("leg watch", self.__watch_legs(last_ns))
        rids = [sample_rid(request.id, sample) for sample in range(request.samples)]
        self.samples[request.id] = list(rids)
        for rid in rids:
            self.legs[rid] = {}
            if self.can_dispatch():
                self.dispatch(rid, request)
            else:
                self.resolve(rid, "failed", "no replica is up")

    def abort(self, request_id: int) -> None:
        for rid in list(self.samples.get(request_id, ())):
            self.resolve(rid, "aborted", "the client gave up")

    def control(
        self, action: Literal["flush_cache", "health_check"], role: Role, replica: int
    ) -> None:
        if ranks := self.ranks[role].get(replica):
            control = Control(next(self.__controls), action)
            self.ports.emit(ControlSent(control.id, action, role, replica))
            self.courier.post(ranks[0], control)

    # Legs

    def can_dispatch(self) -> bool:
        return bool(self.loads["prefill"] and self.loads["decode"])

    def dispatch(self, rid: int, request: Request) -> None:
        prefill = self.route(request, "prefill")
        room, epoch = self.new_room(rid, prefill), self.ranks["prefill"][prefill][0].epoch
        self.open_legs(Generate(rid, room, request, prefill, epoch), self.leg_order())

    def leg_order(self) -> LegOrder:
        """The legs of one group are opened together, once those before them have completed."""
        return self.__leg_order

    def open_legs(self, generate: Generate, order: LegOrder) -> None:
        if len(order) > 1:
            self.__later_legs[generate.rid] = generate, order[1:]
        for role in order[0]:
            if role == "prefill" and generate.prefill_replica in self.loads[role]:
                dp_rank = generate.room % self.deployment.layouts[role].dp_size
                self.open_leg(generate, role, generate.prefill_replica, dp_rank)
            elif role == "decode" and self.loads[role]:
                replica = self.route(generate.request, role)
                self.open_leg(generate, role, replica, self.next_dp_rank(role, replica))
            else:
                self.resolve(generate.rid, "failed", "no replica is up")
                return

    def route(self, request: Request, role: Role) -> int:
        return self.policies[role].choose(request, self.loads[role])

    def new_room(self, rid: int, prefill: int) -> int:
        """One for each sample. Its remainder tells decode which attention group has the prompt."""
        dp_size = self.deployment.layouts["prefill"].dp_size
        return next(self.__rooms) * dp_size + self.next_dp_rank("prefill", prefill)

    def next_dp_rank(self, role: Role, replica: int) -> int:
        turn = self.__dp_turns[role, replica] = self.__dp_turns.get((role, replica), -1) + 1
        return turn % self.deployment.layouts[role].dp_size

    def open_leg(self, generate: Generate, role: Role, replica: int, dp_rank: int) -> None:
        leader = self.ranks[role][replica][self.deployment.layouts[role].rank_at(0, dp_rank, 0)]
        self.legs[generate.rid][role] = Leg(replica, leader)
        self.loads[role][replica] += 1
        self.courier.post(leader, generate)

    def close_leg(self, rid: int, role: Role) -> Leg | None:
        legs = self.legs.get(rid)
        leg = legs.pop(role, None) if legs else None
        if leg:
            self.loads[role][leg.replica] -= 1
        return leg

    def on_leg_ended(self, ended: LegEnded) -> None:
        """The client gets decode's stream, or the first failure of either leg."""
        if ended.outcome != "completed":
            self.resolve(ended.rid, ended.outcome, f"{ended.role}: {ended.reason}")
        elif ended.role == "decode":
            self.resolve(ended.rid, "completed")
        elif ended.rid in self.__later_legs and not self.legs[ended.rid]:
            self.open_legs(*self.__later_legs.pop(ended.rid))

    def resolve(self, rid: int, outcome: Outcome, reason: str = "") -> None:
        for role in ROLES:
            leg = self.close_leg(rid, role)
            if leg and outcome != "completed":
                self.abort_leg(rid, role, leg)
        del self.legs[rid]
        self.__later_legs.pop(rid, None)
        self.ports.emit(Resolved(rid, outcome, reason))
        request_id = request_of(rid)
        self.samples[request_id].remove(rid)
        if not self.samples[request_id]:
            del self.samples[request_id]
            if self.on_request_end:
                self.on_request_end(request_id)

    def abort_leg(self, rid: int, role: Role, leg: Leg) -> None:
        self.courier.post(leg.leader, Abort(rid))

    # Replicas

    def on_replica_up(self, up: ReplicaUp) -> None:
        self.ranks[up.role][up.replica] = up.ranks
        self.loads[up.role] = dict(sorted({**self.loads[up.role], up.replica: 0}.items()))
        if up.ranks[0].epoch:
            self.ports.emit(ReplicaRestarted(up.role, up.replica))

    def on_replica_down(self, down: ReplicaDown) -> None:
        role = down.role
        lost = [
            rid
            for rid, legs in self.legs.items()
            if role in legs and legs[role].replica == down.replica
        ]
        for rid in lost:
            self.close_leg(rid, role)
        del self.ranks[role][down.replica], self.loads[role][down.replica]
        for rid in lost:
            self.on_leg_ended(LegEnded(rid, role, "failed", "the replica went down"))

    def on_note(self, note: Note) -> None:
        """A patch's own message has arrived."""
