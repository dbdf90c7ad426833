"""What each fault can explain, and for which requests.

A fault excuses in proportion. A delay accounts for its own length and no more. Only a fault that
destroys something accounts for a failure, and only one that does so unannounced for a wait that
ends by a timer. None accounts for anything on a replica that it cannot reach.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from pdsim.core.events import FaultStarted
from pdsim.core.keys import ROLES, Role, ns_from_ms, ns_from_s
from pdsim.core.request import request_of
from pdsim.judge.ledger import Ledger
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment

FOREVER = 1 << 62
_MOST_TIES = 256  # more unfinished requests than this are taken to tie all replicas together
_SEND_NS = 20_000_000  # a real process that is killed sooner may take its last message with it

Replica = tuple[Role, int]

_HARMLESS = (faults.FlushCache, faults.HealthCheck, faults.BlockingSends)
_FAILING = (faults.FailWrite, faults.TimeoutWrite, faults.FailLookup, faults.RefuseLeg)
_SILENT = (
    faults.LoseLeg,
    faults.LoseMessage,
    faults.DuplicateMessage,
    faults.Partition,
    faults.Crash,
    faults.FirePoint,
)


@dataclass
class Strike:
    """One action of a fault: on one request, or else on whatever is open on one replica or all."""

    fault: faults.BaseFault
    start_ns: int
    end_ns: int
    rid: int = -1
    replica: Replica | None = None


class Excuses:
    def __init__(self, deployment: Deployment, ledger: Ledger, latency_ns: int) -> None:
        self.end_ns = 0  # of the last fault
        self.started: set[int] = set()  # indices of faults
        self.excused: set[int] = set()  # request ids that a live client or router interfered with
        self.given_up: dict[int, int] = {}  # when, by request id
        self.socket_full_ns = -1  # when a message last had to wait its turn
        self._deployment = deployment
        self._ledger = ledger
        self._latency_ns = latency_ns
        self._all_replicas = {(place.role, place.replica) for place in deployment.places}
        self._by_request: dict[int, list[Strike]] = {}
        self._strikes: list[Strike] = []
        self._windows: list[Strike] = []  # the strikes that are on no one request
        self._clocks: list[Strike] = []
        self._expired: set[int] = set()  # rids whose room outlived its timer on prefill
        self._down: dict[Role, set[int]] = {role: set() for role in ROLES}
        self._outages: dict[Role, list[list[int]]] = {role: [] for role in ROLES}  # of a whole side

    # What happened

    def on_fault(self, at_ns: int, node: int, event: FaultStarted) -> None:
        scenario = self._deployment.scenario
        fault, end_ns = scenario.faults[event.index], at_ns + event.for_ns
        self.started.add(event.index)
        if isinstance(fault, _HARMLESS):
            return
        if isinstance(fault, faults.Partition | faults.FailLookup):
            end_ns += 2 * ns_from_s(scenario.timeouts.http_s)  # a call must time out and back off
        elif isinstance(fault, faults.Crash):
            end_ns += 8 * self._latency_ns  # until the router has heard
        self.end_ns = max(self.end_ns, end_ns)
        replica = (fault.role, fault.replica) if isinstance(fault, faults.ReplicaFault) else None
        if replica is None and node and event.rid < 0:
            place = self._deployment.place(node)
            replica = place.role, place.replica
        strike = Strike(fault, at_ns, end_ns, event.rid, replica)
        if isinstance(fault, faults.Abort):
            self.given_up.setdefault(fault.request, at_ns)
        elif isinstance(fault, faults.ClockSkew | faults.ClockDrift):
            self._clocks.append(strike)
        else:
            self._strikes.append(strike)
            if event.rid < 0:
                self._windows.append(strike)
            else:
                self._by_request.setdefault(request_of(event.rid), []).append(strike)

    def on_write_timed_out(self, at_ns: int, rid: int) -> None:
        """The wait for it to land begins when the engine hears, which another write can put off."""
        end_ns = at_ns + ns_from_s(self._deployment.scenario.timeouts.late_write_s)
        for strike in self._by_request.get(request_of(rid), ()):
            if isinstance(strike.fault, faults.TimeoutWrite):
                strike.end_ns = max(strike.end_ns, end_ns)
                self.end_ns = max(self.end_ns, end_ns)

    def on_room_expired(self, at_ns: int, rid: int) -> None:
        """Its timer starts a moment after decode's own, so the least delay can let it win."""
        if rid in self._ledger.unresolved:
            age_ns = at_ns - self._ledger.records[rid].arrived_ns + self.clock_gain_ns(rid, at_ns)
            if age_ns >= ns_from_s(self._deployment.scenario.timeouts.waiting_s):
                self._expired.add(rid)

    def on_killed(self, at_ns: int, role: Role, replica: int) -> None:
        self._down[role].add(replica)
        if len(self._down[role]) == self._deployment.layouts[role].replicas:
            self._outages[role].append([at_ns, FOREVER])

    def on_restarted(self, at_ns: int, role: Role, replica: int) -> None:
        self._down[role].discard(replica)
        for outage in self._outages[role][-1:]:
            outage[1] = min(outage[1], at_ns)

    # What that explains

    def delayed_until_ns(self, rid: int, *but_for: type[faults.BaseFault]) -> int:
        """The end of the last fault that can have held this request up."""
        strikes = [each for each in self._reaching(rid) if not isinstance(each.fault, but_for)]
        return max((strike.end_ns for strike in strikes), default=-1)

    def clock_gain_ns(self, rid: int, now_ns: int) -> int:
        """By how much its timers may have been brought forward."""
        arrived_ns, gain_ns = self._ledger.records[rid].arrived_ns, 0
        for strike in self._clocks:
            if strike.replica not in self._replicas_of(rid):
                continue
            if isinstance(strike.fault, faults.ClockDrift):
                since_ns = max(arrived_ns, strike.start_ns)
                gain_ns += max(0, round((now_ns - since_ns) * strike.fault.percent / 100))
            elif isinstance(strike.fault, faults.ClockSkew) and strike.start_ns >= arrived_ns:
                gain_ns += ns_from_ms(strike.fault.by_ms)
        return gain_ns

    def explains_silence(self, rid: int, now_ns: int) -> bool:
        """Whether something that it waits for may have vanished, with nobody told."""
        resolved_ns = self._ledger.resolved_ns.get(rid, FOREVER)
        return request_of(rid) in self.excused or any(
            isinstance(strike.fault, _SILENT)
            # An abort that overtakes its request finds nothing to abort. A request that is
            # late may also have to wait for room in the socket, beside its abort.
            or (
                isinstance(strike.fault, faults.DelayLeg)
                and (resolved_ns <= strike.end_ns or self.socket_full_ns >= strike.start_ns)
            )
            for strike in self._striking(rid, now_ns)
        )

    def explains_failure(self, rid: int, now_ns: int) -> bool:
        arrived_ns, scenario = self._ledger.records[rid].arrived_ns, self._deployment.scenario
        until_ns: dict[Role, int] = {"prefill": self._needs_prefill_until_ns(rid), "decode": now_ns}
        if request_of(rid) in self.excused or any(
            isinstance(strike.fault, _FAILING + _SILENT)
            and not (strike.replica and strike.start_ns > until_ns[strike.replica[0]])
            for strike in self._striking(rid, now_ns)
        ):
            return True
        for role, outages in self._outages.items():
            for start_ns, end_ns in outages:
                if start_ns <= min(now_ns, until_ns[role]) and arrived_ns <= end_ns:
                    return True
        # Not every timer says that it ran out, so a delay near the length of one is enough.
        delay_ns = self.clock_gain_ns(rid, now_ns) + sum(
            max(0, min(strike.end_ns, now_ns) - max(strike.start_ns, arrived_ns))
            for strike in self._reaching(rid)
        )
        if delay_ns and rid in self._expired:
            return True
        shorter_s = min(scenario.prefill_timeout_s, scenario.timeouts.waiting_s)
        return delay_ns >= ns_from_s(shorter_s) // 2

    def neighbours(self, rid: int, rids: Iterable[int]) -> list[int]:
        """Those of `rids` that can hold this request up."""
        reach = self._reach_of(rid)
        return [other for other in rids if not reach.isdisjoint(self._replicas_of(other))]

    def nodes_apart_from(self, rid: int) -> set[int]:
        """Those whose work has nothing to do with this request."""
        reach, places = self._reach_of(rid), self._deployment.places
        if len(reach) == len(self._all_replicas):
            return set()
        return {place.node for place in places if (place.role, place.replica) not in reach}

    def _needs_prefill_until_ns(self, rid: int) -> int:
        """Once decode has its KV and the router has heard so, prefill's fate is nothing to it."""
        life_cycle, record = self._deployment.life_cycle, self._ledger.records[rid]
        stages = life_cycle.handed_over, life_cycle.collected
        ends_ns = [record.stage_ends_ns[life_cycle.stage_index[s]] if s else -1 for s in stages]
        if min(ends_ns) < 0 or self.socket_full_ns >= record.arrived_ns:
            return FOREVER
        return max(ends_ns) + 8 * self._latency_ns + _SEND_NS

    def _striking(self, rid: int, now_ns: int) -> list[Strike]:
        """The strikes on this very request."""
        arrived_ns = self._ledger.records[rid].arrived_ns
        return self._by_request.get(request_of(rid), []) + [
            strike
            for strike in self._windows
            if strike.start_ns <= now_ns
            and arrived_ns <= strike.end_ns
            and (strike.replica is None or strike.replica in self._replicas_of(rid))
        ]

    def _reaching(self, rid: int) -> list[Strike]:
        """The strikes on it, and on whatever it may be waiting behind."""
        if not self._strikes:
            return []
        reach = self._reach_of(rid)
        return [
            strike
            for strike in self._strikes
            if strike.replica in reach
            or (strike.rid >= 0 and not reach.isdisjoint(self._replicas_of(strike.rid)))
            or (strike.rid < 0 and strike.replica is None)
        ]

    def _reach_of(self, rid: int) -> set[Replica]:
        """Its replicas, and those that unfinished requests tie to them."""
        reach, size = self._replicas_of(rid), 0
        if len(reach) == len(self._all_replicas) or len(self._ledger.requests) > _MOST_TIES:
            return self._all_replicas
        ties = {frozenset(self._replicas_of(other)) for other in self._ledger.requests}
        while size < len(reach):
            size = len(reach)
            reach = reach.union(*(tie for tie in ties if not reach.isdisjoint(tie)))
        return reach

    def _replicas_of(self, rid: int) -> set[Replica]:
        """A leg that no rank has taken in may be on its way to any replica of that side."""
        record, layouts = self._ledger.records[rid], self._deployment.layouts
        known = zip(ROLES, (record.prefill_replica, record.decode_replica), strict=True)
        return {
            (role, each)
            for role, replica in known
            for each in ((replica,) if replica >= 0 else range(layouts[role].replicas))
        }
