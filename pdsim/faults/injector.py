"""Wraps a node's ports in the scenario's faults. There is one injector in each process."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pdsim.core.events import Event, FaultStarted
from pdsim.core.keys import ROLES
from pdsim.core.points import MARKING_EVENTS, point_of
from pdsim.core.ports import Group, NodePorts, RankPorts
from pdsim.core.problems import BadKey, suggestion
from pdsim.engine.router import Router
from pdsim.faults import mailbox, timing, transfer
from pdsim.faults.schedule import Schedule, hits, is_about, matches
from pdsim.faults.timed import ReplicaAction, TimedFaults
from pdsim.faults.timing import FaultyGroup, FaultyHost
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class Injector:
    """`announce` is told when an anchor is reached here, for the other processes' `trigger`."""

    def __init__(
        self, deployment: Deployment, announce: Callable[[int, int], None] | None = None
    ) -> None:
        check_names(deployment)
        self._schedule = Schedule(deployment)
        self._announce = announce

    def trigger(self, index: int, at_ns: int) -> None:
        self._schedule.trigger(index, at_ns)

    def start_timed_faults(
        self, router: Router, kill: ReplicaAction, restart: ReplicaAction
    ) -> None:
        TimedFaults(self._schedule, router, kill, restart).start()

    def wrap_router(self, ports: NodePorts) -> NodePorts:
        wrapped = replace(ports)
        self._wrap_node(None, ports, wrapped)
        return wrapped

    def wrap_rank(self, place: Place, ports: RankPorts) -> RankPorts:
        schedule = self._schedule
        if not schedule.faults:
            return ports
        wrapped = replace(ports)
        self._wrap_node(place, ports, wrapped)
        if schedule.has(*transfer.WRITE_KINDS):
            wrapped.transport = transfer.FaultyTransport(schedule, place, ports)
        if "host_tier" in schedule.deployment.features:
            wrapped.executor = transfer.FaultyExecutor(schedule, place, ports)
        if schedule.has(*transfer.ROUTE_KINDS):
            wrapped.routes = transfer.FaultyRoutes(schedule, place, ports)
        host = FaultyHost(schedule, place, ports)
        if any(isinstance(fault, timing.KINDS) and hits(fault, place) for fault in schedule.faults):
            wrapped.host = host
        if wrapped.host is host or schedule.has(faults.BlockingSends):
            groups: list[Group] = [ports.attn_tp, ports.tp, ports.pp]
            wrapped.attn_tp, wrapped.tp, wrapped.pp = (
                FaultyGroup(schedule, host, g) for g in groups
            )
        return wrapped

    def _wrap_node(self, place: Place | None, ports: NodePorts, wrapped: NodePorts) -> None:
        if self._schedule.has(*mailbox.KINDS):
            wrapped.mailbox = mailbox.FaultyMailbox(self._schedule, place, ports)
        rank = place.rank if place else 0
        if self._schedule.has(faults.FirePoint):
            wrapped.fault_point = self._fault_point(rank, ports)
        anchors: dict[str, list[tuple[int, faults.Anchor]]] = {}
        for index, fault in enumerate(self._schedule.faults):
            if (
                fault.when
                and matches(fault.when.rank, rank)
                and _may_reach(place, fault.when.point)
            ):
                anchors.setdefault(fault.when.point, []).append((index, fault.when))
        if anchors:
            wrapped.emit = self._watch_for(anchors, ports)

    def _watch_for(
        self, anchors: dict[str, list[tuple[int, faults.Anchor]]], ports: NodePorts
    ) -> Callable[[Event], None]:
        visits: Counter[int] = Counter()

        def emit(event: Event) -> None:
            ports.emit(event)
            if type(event) in MARKING_EVENTS and (reached := point_of(event)):
                for index, anchor in anchors.get(reached[0], ()):
                    if any(is_about(anchor.request, rid) for rid in reached[1]):
                        visits[index] += 1
                        if visits[index] == anchor.visit:
                            self._reach(index, ports.host.now_ns())

        return emit

    def _reach(self, index: int, now_ns: int) -> None:
        if self._schedule.trigger(index, now_ns) and self._announce:
            self._announce(index, now_ns)

    def _fault_point(self, rank: int, ports: NodePorts) -> Callable[[str, int], bool]:
        spent: set[int] = set()

        def fires(point: str, rid: int) -> bool:
            for index, fault in self._schedule.started(faults.FirePoint, ports.host.now_ns()):
                if (
                    fault.point == point
                    and index not in spent
                    and is_about(fault.request, rid)
                    and matches(fault.rank, rank)
                ):
                    spent.add(index)
                    ports.emit(FaultStarted(index, 0, rid))
                    return True
            return False

        return fires


def _may_reach(place: Place | None, point: str) -> bool:
    side = point.partition(".")[0]
    return side not in (*ROLES, "router") or side == (place.role if place else "router")


def check_names(deployment: Deployment) -> None:
    """A patch may bring names of its own, so only an unpatched scenario can be held to these."""
    scenario, life_cycle = deployment.scenario, deployment.life_cycle
    if scenario.patches or scenario.scheduler != "reference":
        return
    for index, fault in enumerate(scenario.faults):
        if fault.when and fault.when.point not in life_cycle.points:
            hint = suggestion(fault.when.point, sorted(life_cycle.points))
            raise BadKey(("faults", index, "when", "point"), f"there is no such point; {hint}")
        if isinstance(fault, faults.MessageFault) and fault.message not in life_cycle.messages:
            hint = suggestion(fault.message, life_cycle.messages)
            raise BadKey(("faults", index, "message"), f"there is no such message; {hint}")
