"""One judged run on real ranks. The router, its clients and the judge live in this process."""

import asyncio

from msgspec.structs import replace

from pdsim.core.events import Crashed, Event, ReplicaKilled
from pdsim.core.findings import Finding, Wait
from pdsim.core.keys import Role, ns_from_s
from pdsim.core.messages import ReplicaDown, ReplicaUp
from pdsim.core.ports import NodePorts
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.engine.nodes import start_router
from pdsim.engine.parts import Parts
from pdsim.faults.injector import Injector
from pdsim.judge.judge import Judge
from pdsim.judge.view import WorldView
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import ROUTER
from pdsim_backends import wire
from pdsim_backends.launch.controller import RunController
from pdsim_backends.launch.fleet import Allocation, Fleet, Replica
from pdsim_backends.launch.merge import Merge
from pdsim_backends.launch.process import Notification, RankProcess
from pdsim_backends.launch.watchdog import LOOK_INTERVAL_NS, ClusterSnapshot, Watchdog
from pdsim_backends.node.records import Mismatch
from pdsim_backends.transports.catalog import MOONCAKE_WARNING, TransportKind

_TICK_S = 0.01
# What the judge allows for a message between busy processes, whatever the scenario's link says.
_REAL_LATENCY_US = 25_000
_LONGEST_WORK_NS = 60 * 10**9  # past this, a forward pass or a write is taken to have hung
_GRACE_NS = 2_000 * _REAL_LATENCY_US


class Supervisor:
    def __init__(
        self,
        fleet: Fleet,
        allocation: Allocation,
        backend: str,
        kind: TransportKind,
        options: RunOptions,
    ) -> None:
        self.has_begun = self.is_interrupted = False
        self._deployment = deployment = allocation.deployment
        self._replicas = list(allocation.incarnations)
        self._kind = kind
        self._options = options
        self._controller = RunController(fleet, allocation, self._emit)
        view = WorldView(backend, skipped_checks=_skipped_checks(deployment))
        judged = load_parts(deployment.scenario).declared_in(_with_real_latency(deployment))
        self._judge = Judge(judged, view, options.observers)
        self._watchdog = Watchdog(self._judge)
        self._injector = Injector(deployment, self._announce)
        self._merge = Merge[Event | int]()  # a number is how long a rank has been at work
        self._triggers: list[wire.Trigger] = []
        self._mismatch: Mismatch | None = None
        self._gave_up: list[tuple[int, wire.GaveUp]] = []  # by node
        self._lost: list[tuple[RankProcess, wire.Failed | None]] = []
        self._killings: dict[Replica, asyncio.Future[None]] = {}
        self._being_killed: dict[RankProcess, int] = {}  # and when each was last heard from

    async def run(self, parts: Parts, workload: Workload) -> Run:
        controller = self._controller
        try:
            await controller.prepare(self._options.timeout_s)
            for replica in self._replicas:
                self._start(replica)
            ports = NodePorts(host=controller.host, mailbox=controller.mailbox, emit=self._emit)
            router = start_router(
                self._deployment, self._injector.wrap_router(ports), parts, workload
            )
            self._injector.start_timed_faults(router, self._kill, self._restart)
            self.has_begun = True
            await self._watch(workload)
            await asyncio.gather(*self._killings.values())
            await controller.stop(in_doubt=self._judge.finding is not None)
            return self.conclude()
        finally:
            await controller.close()

    def conclude(self) -> Run:
        if not self._judge.finding:
            self._judge_until(self._controller.host.now_ns())
        run = self._judge.conclude()
        run.result.transport = self._kind.name
        run.result.notes += self._controller.notes
        if self._kind.mooncake_protocol:
            run.result.notes.append(MOONCAKE_WARNING)
        run.result.notes = list(dict.fromkeys(run.result.notes))
        return run

    async def _watch(self, workload: Workload) -> None:
        judge, host, timeout_s = self._judge, self._controller.host, self._options.timeout_s
        looked_ns, unsettled_ns, cluster = 0, 0, None
        while not judge.finding:
            await asyncio.sleep(_TICK_S)
            now_ns, cluster = host.now_ns(), None
            known_ns = self._merge.complete_until_ns(now_ns)
            self._judge_until(known_ns)
            if self._options.on_progress:
                self._options.on_progress(judge.resolved, workload.total)
            if not judge.settled():
                unsettled_ns = known_ns
            if self._lost:
                await self._report_loss(*self._lost[0])
            elif self._gave_up:
                self._report_missing(cluster := await self._snapshot(), *self._gave_up[0])
            elif self._mismatch:
                self._watchdog.diverged(cluster := await self._snapshot(), self._mismatch)
            elif judge.settled() and known_ns > max(unsettled_ns, judge.faults_end_ns) + _GRACE_NS:
                return
            elif self.is_interrupted:
                judge.give_up("the run was interrupted")
            elif timeout_s is not None and now_ns > ns_from_s(timeout_s):
                judge.give_up(f"the run was stopped at its timeout of {timeout_s:g} s")
            elif known_ns > max(looked_ns, judge.last_progress_ns()) + LOOK_INTERVAL_NS:
                cluster = await self._snapshot()
                self._watchdog.look(cluster, known_ns, judge.overdue(known_ns))
                looked_ns = host.now_ns()
        if judge.finding.verdict == "stall":
            cluster = seen = await self._snapshot()
            judge.explain_stall(
                lambda since_ns: (seen.waits(host.now_ns() - since_ns), seen.stuck())
            )
        if judge.finding.verdict in ("deadlock", "livelock", "divergence", "inconclusive"):
            (cluster or await self._snapshot()).annotate(judge.finding)

    async def _snapshot(self) -> ClusterSnapshot:
        return ClusterSnapshot(self._deployment, await self._controller.inspect())

    def _judge_until(self, until_ns: int) -> None:
        for at_ns, node, event in self._merge.release(until_ns):
            if isinstance(event, int):
                self._judge.busy(at_ns - min(event, _LONGEST_WORK_NS), at_ns)
            elif not (self._lost and isinstance(event, Crashed)):  # it found its neighbour gone
                self._judge.observe(at_ns, node, event)

    async def _report_loss(self, rank: RankProcess, failure: wire.Failed | None) -> None:
        self._judge_until(self._controller.host.now_ns())
        exit_cause = "it failed" if failure else await self._controller.exit_cause(rank)
        told = failure.message.splitlines() if failure else []
        self._judge.report(
            Finding(
                verdict="crash",
                summary=f"{self._deployment.name(rank.node)} went down, for no fault: {exit_cause}",
                mechanism="a rank's process ended",
                details=told + self._controller.log_tail(rank),
            )
        )

    def _report_missing(self, cluster: ClusterSnapshot, node: int, gave_up: wire.GaveUp) -> None:
        """The first to give up is believed: a rank that comes late then misses it in turn."""
        name, operation = self._deployment.name, f"the {gave_up.algorithm} all-reduce"
        wait = Wait(name(node), tuple(map(name, gave_up.missing)), operation)
        self._judge.hang(self._controller.host.now_ns(), [wait], cluster.stuck())

    # What the nodes say

    def _emit(self, event: Event) -> None:
        # A replica is recorded as killed when it really is dead.
        if not isinstance(event, ReplicaKilled) and not self._controller.host.stopped:
            self._merge.add(self._controller.host.now_ns(), ROUTER, event)

    def _on_notification(self, rank: RankProcess, notification: Notification) -> None:
        is_being_killed = rank in self._being_killed
        if isinstance(notification, wire.Events):
            for at_ns, event in map(wire.decode_event, notification.events):
                if not (is_being_killed and isinstance(event, Crashed)):
                    self._merge.add(at_ns, rank.node, event)
            if notification.working_ns is not None:
                self._merge.add(notification.until_ns, rank.node, notification.working_ns)
            self._merge.promise(rank.number, notification.until_ns)
            if is_being_killed:
                self._being_killed[rank] = notification.until_ns
        elif isinstance(notification, wire.Trigger):
            self._injector.trigger(notification.index, notification.at_ns)
            self._announce(notification.index, notification.at_ns)
        elif isinstance(notification, wire.Diverged):
            self._mismatch = self._mismatch or notification.mismatch
        elif isinstance(notification, wire.GaveUp):
            if not is_being_killed:
                self._gave_up.append((rank.node, notification))
        elif not is_being_killed:
            self._lost.append((rank, notification))

    def _announce(self, index: int, at_ns: int) -> None:
        self._triggers.append(wire.Trigger(index, at_ns))
        for rank in self._controller.ranks:
            rank.send(self._triggers[-1])

    # Replicas

    def _start(self, replica: Replica) -> None:
        addresses = self._controller.start(replica, self._on_notification)
        for rank in self._controller.live[replica]:
            self._merge.promise(rank.number, self._controller.host.now_ns())
            for trigger in self._triggers:
                rank.send(trigger)
        self._controller.mailbox.put(ReplicaUp(*replica, addresses))

    def _kill(self, role: Role, index: int) -> None:
        controller, incarnation = self._controller, self._controller.live[role, index]
        self._being_killed |= dict.fromkeys(incarnation, controller.host.now_ns())

        async def kill() -> None:
            await controller.kill((role, index))
            died_ns = max(self._being_killed[rank] for rank in incarnation)
            self._merge.add(died_ns, ROUTER, ReplicaKilled(role, index))
            for rank in incarnation:
                self._merge.forget(rank.number)
            controller.mailbox.put(ReplicaDown(role, index))

        self._killings[role, index] = asyncio.ensure_future(kill())

    def _restart(self, role: Role, index: int) -> None:
        async def restart() -> None:
            await asyncio.shield(self._killings[role, index])
            self._start((role, index))

        self._controller.host.spawn("fault", restart())


def _with_real_latency(deployment: Deployment) -> Deployment:
    link = replace(deployment.scenario.link, latency_us=_REAL_LATENCY_US)
    return replace(deployment, scenario=replace(deployment.scenario, link=link))


def _skipped_checks(deployment: Deployment) -> tuple[str, ...]:
    if deployment.model.is_toy:
        return ("KV provenance (wrong KV still shows, as a wrong token)",)
    return ("KV provenance", "tokens against an oracle, which only `model: toy` has")
