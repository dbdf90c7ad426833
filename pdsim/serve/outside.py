"""Workers behind somebody else's router: the two legs of a request meet by their room."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from pdsim.core.events import Resolved, Submitted
from pdsim.core.keys import ROLES, Role, ns_from_s
from pdsim.core.messages import Generate, LegEnded, Outcome
from pdsim.core.ports import NodePorts
from pdsim.core.request import Request, request_of, sample_rid
from pdsim.engine.parts import P, Parts
from pdsim.engine.router import Router
from pdsim.judge.judge import Judge
from pdsim.scenario.deployment import Deployment
from pdsim.serve.prompts import Requests
from pdsim.serve.tickets import Streams, Ticket

_REFUSALS_REMEMBERED = 10_000


class OutsideRouter(Router):
    """It decides nothing: a leg goes where it was sent, and ends without regard to the other."""

    def __init__(self, deployment: Deployment, ports: NodePorts, parts: Parts) -> None:
        super().__init__(deployment, ports, parts)
        self.tell: Callable[[LegEnded], None] = lambda ended: None
        self.is_alone = False  # the real router is gone, so a failed leg aborts the other
        self._failures: dict[int, LegEnded] = {}  # the first of each unresolved sample

    def announce(self, request: Request) -> None:
        self.ports.emit(Submitted(request))
        self.samples[request.id] = _rids(request)

    def post(self, request: Request, room: int, role: Role, replica: int, prefill: int) -> None:
        dp_size = self.deployment.layouts["prefill"].dp_size
        for rid in _rids(request):
            self.legs.setdefault(rid, {})
            if replica not in self.ranks[role] or prefill not in self.ranks["prefill"]:
                self.on_leg_ended(LegEnded(rid, role, "failed", "the replica is down"))
                continue
            # A router may use a room again while a rank still holds it for an aborted request.
            own_room = (rid + 1) * dp_size + room % dp_size
            leg = Generate(rid, own_room, request, prefill, self.ranks["prefill"][prefill][0].epoch)
            dp_rank = room % dp_size if role == "prefill" else self.next_dp_rank(role, replica)
            self.open_leg(leg, role, replica, dp_rank)

    def abort(self, request_id: int) -> None:
        for rid in list(self.samples.get(request_id, ())):
            for role in ROLES:
                self.drop_leg(rid, role)

    def drop_leg(self, rid: int, role: Role) -> None:
        if leg := self.close_leg(rid, role):
            self.abort_leg(rid, role, leg)
            self.on_leg_ended(LegEnded(rid, role, "aborted", "the client gave up"))

    def go_on_alone(self) -> None:
        self.is_alone = True
        for rid in list(self._failures):
            self.drop_leg(rid, "decode")
        for rid in [rid for rid in self.legs if rid not in self.samples.get(request_of(rid), ())]:
            self.drop_leg(rid, "prefill")

    def on_leg_ended(self, ended: LegEnded) -> None:
        rid, is_last = ended.rid, not self.legs.get(ended.rid)
        if is_last:
            self.legs.pop(rid, None)
        self.tell(ended)
        unresolved = self.samples.get(request_of(rid), [])
        if rid in unresolved and (ended.role == "decode" or is_last):
            first = self._failures.pop(rid, ended)
            self._settle(ended if ended.outcome == "completed" else first)
        elif rid in unresolved and ended.outcome != "completed":
            self._failures[rid] = ended
        if self.is_alone and ended.outcome != "completed":
            for role in ROLES:
                self.drop_leg(rid, role)

    def _settle(self, ended: LegEnded) -> None:
        reason = ended.reason and f"{ended.role}: {ended.reason}"
        self.ports.emit(Resolved(ended.rid, ended.outcome, reason))
        request_id = request_of(ended.rid)
        self.samples[request_id].remove(ended.rid)
        if not self.samples[request_id]:
            del self.samples[request_id]
            if self.on_request_end:
                self.on_request_end(request_id)


class OutsideParts(Parts):
    """The scenario's parts, but for its router: a patch cannot change somebody else's."""

    def __init__(self, parts: Parts) -> None:
        vars(self).update(vars(parts))

    def make(self, part: type[P], *args: Any) -> P:
        return cast(P, OutsideRouter(*args)) if part is Router else super().make(part, *args)


@dataclass
class Pair:
    room: int
    prefill: int | None  # None while only a decode leg has come, which did not say
    tickets: dict[Role, Ticket] = field(default_factory=dict)
    request: Request | None = None


class Rooms:
    """Pairs legs. A room is free again as soon as it has no open leg."""

    def __init__(
        self, router: OutsideRouter, judge: Judge, requests: Requests, streams: Streams
    ) -> None:
        self.prefill_by_port: dict[int | None, int] = {}
        self._router = router
        self._judge = judge
        self._requests = requests
        self._streams = streams
        self._pairs: dict[int, Pair] = {}
        self._by_request: dict[int, Pair] = {}
        self._refused: deque[int | None] = deque(maxlen=_REFUSALS_REMEMBERED)
        router.tell = self._on_leg_ended

    def submit(self, ticket: Ticket) -> None:
        room, prefill = ticket.ask.room, self._prefill_of(ticket)
        assert room is not None
        pair = self._pairs.setdefault(room, Pair(room, prefill))
        if conflict := _conflict(pair, ticket, prefill):
            ticket.end("rejected", f"bootstrap_room {room} {conflict}")
            return
        pair.tickets[ticket.role] = ticket
        pair.prefill = pair.prefill if prefill is None else prefill
        if pair.prefill is None:
            self._router.ports.host.spawn("client", self._expire(pair, ticket))
            if room in self._refused:
                self._refused.remove(room)
                self.on_prefill_refused(room)
            return
        for each in [each for each in pair.tickets.values() if each.request is None]:
            self._post(pair, each)

    def on_prefill_refused(self, room: int | None) -> None:
        """A decode leg that named no prefill worker could not otherwise learn that it is down."""
        pair = None if room is None else self._pairs.get(room)
        if pair and pair.prefill is None:
            self._turn_away(pair, "failed", "its prefill worker is down")
        else:
            self._refused.append(room)

    def abort(self, ticket: Ticket) -> None:
        if ticket.request:
            for rid in _rids(ticket.request):
                self._router.drop_leg(rid, ticket.role)
        elif ticket.is_open and ticket.ask.room in self._pairs:
            self._turn_away(self._pairs[ticket.ask.room], "aborted", "the client gave up")

    def close(self) -> None:
        """No more legs will come."""
        self._router.go_on_alone()
        for pair in list(self._pairs.values()):
            if len(pair.tickets) == 1:
                self.abort(*pair.tickets.values())

    def _prefill_of(self, ticket: Ticket) -> int | None:
        if ticket.worker and ticket.role == "prefill":
            return ticket.worker.replica
        if self._router.deployment.layouts["prefill"].replicas == 1:
            return 0
        return self.prefill_by_port.get(ticket.ask.bootstrap_port)

    def _post(self, pair: Pair, ticket: Ticket) -> None:
        assert ticket.worker and pair.prefill is not None
        if pair.request is None:
            request = pair.request = self._requests.make(ticket.ask)
            self._by_request[request.id] = pair
            self._router.announce(request)
            self._judge.excused.add(request.id)  # a leg that never comes is the router's fault
        else:
            # Some routers ask prefill for one token. It is decode's length that the client gets.
            request = self._requests.with_lengths(pair.request, ticket.ask)
            self._judge.excused.discard(request.id)
            if ticket.role == "decode":
                self._judge.ledger.requests.update(dict.fromkeys(_rids(request), request))
        self._streams.bind(ticket, request)
        self._router.post(request, pair.room, ticket.role, ticket.worker.replica, pair.prefill)

    async def _expire(self, pair: Pair, ticket: Ticket) -> None:
        timeouts = self._router.deployment.scenario.timeouts
        await self._router.ports.host.sleep(ns_from_s(timeouts.waiting_s))
        if ticket.is_open and ticket.request is None:
            self._turn_away(pair, "failed", f"no prefill worker got bootstrap_room {pair.room}")

    def _turn_away(self, pair: Pair, outcome: Outcome, reason: str) -> None:
        """Ends a decode leg that is still held back."""
        pair.tickets["decode"].end(outcome, reason)
        del self._pairs[pair.room]

    def _on_leg_ended(self, ended: LegEnded) -> None:
        self._streams.end(ended.rid, ended.role, ended.outcome, ended.reason)
        pair = self._by_request[request_of(ended.rid)]
        if not any(ticket.is_open for ticket in pair.tickets.values()):
            del self._pairs[pair.room], self._by_request[request_of(ended.rid)]


def _conflict(pair: Pair, ticket: Ticket, prefill: int | None) -> str | None:
    if ticket.role in pair.tickets:
        return f"is in use by another {ticket.role} request"
    for other in pair.tickets.values():
        for name in ("token_ids", "samples", "ignore_eos"):
            if getattr(other.ask, name) != getattr(ticket.ask, name):
                return f"has another request on the {other.role} side: their {name} differ"
    if None not in (prefill, pair.prefill) and prefill != pair.prefill:
        return "went to one prefill worker, but decode's bootstrap_port names another"
    return None


def _rids(request: Request) -> list[int]:
    return [sample_rid(request.id, sample) for sample in range(request.samples)]
