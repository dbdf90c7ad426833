"""One judged run on real ranks. The router, its clients and the judge live in this process."""

import asyncio

from msgspec.structs import replace

from pdsim.core.events import Crashed, Event, ReplicaKilled
from pdsim.core.findings import Finding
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
from pdsim_backends.launch.fleet import Allocation, Fleet, Replica
from pdsim_backends.launch.merge import Merge
from pdsim_backends.launch.process import News, RankProcess
from pdsim_backends.launch.stage import Stage
from pdsim_backends.launch.watchdog import LOOK_INTERVAL_NS, Picture, Watchdog
from pdsim_backends.node.records import Mismatch
from pdsim_backends.transports.catalog import TransportKind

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
        self._replicas = list(allocation.crews)
        self._kind = kind
        self._options = options
        self._stage = Stage(fleet, allocation, self._emit)
        view = WorldView(backend, skipped_checks=_skipped_checks(deployment))
        judged = load_parts(deployment.scenario).declared_in(_with_real_latency(deployment))
        self._judge = Judge(judged, view, options.observers)
        self._watchdog = Watchdog(self._judge)
        self._injector = Injector(deployment, self._announce)
        self._merge = Merge[Event | int]()  # a number is how long a rank has been at work
        self._triggers: list[wire.Trigger] = []
        self._mismatch: Mismatch | None = None
        self._lost: list[tuple[RankProcess, wire.Failed | None]] = []
        self._killings: dict[Replica, asyncio.Future[None]] = {}
        self._doomed: dict[RankProcess, int] = {}  # and when each was last heard from

    async def run(self, parts: Parts, workload: Workload) -> Run:
        stage = self._stage
        try:
            await stage.prepare(self._options.timeout_s)
            for replica in self._replicas:
                self._start(replica)
            ports = NodePorts(host=stage.host, mailbox=stage.mailbox, emit=self._emit)
            router = start_router(
                self._deployment, self._injector.wrap_router(ports), parts, workload
            )
            self._injector.start_timed_faults(router, self._kill, self._restart)
            self.has_begun = True
            await self._watch(workload)
            await asyncio.gather(*self._killings.values())
            await stage.stop(in_doubt=self._judge.finding is not None)
            return self.conclude()
        finally:
            await stage.close()

    def conclude(self) -> Run:
        if not self._judge.finding:
            self._judge_until(self._stage.host.now_ns())
        run = self._judge.conclude()
        run.result.transport = self._kind.name
        run.result.notes += self._stage.notes
        if self._kind.mooncake_protocol:
            run.result.notes.append("Mooncake listens on every interface, with no authentication")
        return run

    async def _watch(self, workload: Workload) -> None:
        judge, host, timeout_s = self._judge, self._stage.host, self._options.timeout_s
        looked_ns, unsettled_ns, picture = 0, 0, None
        while not judge.finding:
            await asyncio.sleep(_TICK_S)
            now_ns, picture = host.now_ns(), None
            known_ns = self._merge.complete_until_ns(now_ns)
            self._judge_until(known_ns)
            if self._options.on_progress:
                self._options.on_progress(judge.resolved, workload.total)
            if not judge.settled():
                unsettled_ns = known_ns
            if self._lost:
                await self._report_loss(*self._lost[0])
            elif self._mismatch:
                self._watchdog.diverged(picture := await self._picture(), self._mismatch)
            elif judge.settled() and known_ns > max(unsettled_ns, judge.faults_end_ns) + _GRACE_NS:
                return
            elif self.is_interrupted:
                judge.give_up("the run was interrupted")
            elif timeout_s is not None and now_ns > ns_from_s(timeout_s):
                judge.give_up(f"the run was stopped at its timeout of {timeout_s:g} s")
            elif known_ns > max(looked_ns, judge.last_progress_ns()) + LOOK_INTERVAL_NS:
                picture = await self._picture()
                self._watchdog.look(picture, known_ns, judge.overdue(known_ns))
                looked_ns = host.now_ns()
        if judge.finding.verdict == "stall":
            picture = seen = await self._picture()
            judge.explain_stall(
                lambda since_ns: (seen.waits(host.now_ns() - since_ns), seen.stuck())
            )
        if judge.finding.verdict in ("deadlock", "livelock", "divergence", "inconclusive"):
            (picture or await self._picture()).annotate(judge.finding)

    async def _picture(self) -> Picture:
        return Picture(self._deployment, await self._stage.inspect())

    def _judge_until(self, until_ns: int) -> None:
        for at_ns, node, event in self._merge.release(until_ns):
            if isinstance(event, int):
                self._judge.busy(at_ns - min(event, _LONGEST_WORK_NS), at_ns)
            elif not (self._lost and isinstance(event, Crashed)):  # it found its neighbour gone
                self._judge.observe(at_ns, node, event)

    async def _report_loss(self, rank: RankProcess, failure: wire.Failed | None) -> None:
        self._judge_until(self._stage.host.now_ns())
        fate = "it failed" if failure else await self._stage.fate(rank)
        told = failure.message.splitlines() if failure else []
        self._judge.report(
            Finding(
                verdict="crash",
                summary=f"{self._deployment.name(rank.node)} went down, for no fault: {fate}",
                mechanism="a rank's process ended",
                details=told + self._stage.last_words(rank),
            )
        )

    # What the nodes say

    def _emit(self, event: Event) -> None:
        # A replica is recorded as killed when it really is dead.
        if not isinstance(event, ReplicaKilled) and not self._stage.host.stopped:
            self._merge.add(self._stage.host.now_ns(), ROUTER, event)

    def _on_news(self, rank: RankProcess, news: News) -> None:
        is_doomed = rank in self._doomed
        if isinstance(news, wire.Events):
            for at_ns, event in map(wire.decode_event, news.events):
                if not (is_doomed and isinstance(event, Crashed)):
                    self._merge.add(at_ns, rank.node, event)
            if news.working_ns is not None:
                self._merge.add(news.until_ns, rank.node, news.working_ns)
            self._merge.promise(rank.number, news.until_ns)
            if is_doomed:
                self._doomed[rank] = news.until_ns
        elif isinstance(news, wire.Trigger):
            self._injector.trigger(news.index, news.at_ns)
            self._announce(news.index, news.at_ns)
        elif isinstance(news, wire.Diverged):
            self._mismatch = self._mismatch or news.mismatch
        elif not is_doomed:
            self._lost.append((rank, news))

    def _announce(self, index: int, at_ns: int) -> None:
        self._triggers.append(wire.Trigger(index, at_ns))
        for rank in self._stage.ranks:
            rank.send(self._triggers[-1])

    # Replicas

    def _start(self, replica: Replica) -> None:
        addresses = self._stage.start(replica, self._on_news)
        for rank in self._stage.live[replica]:
            self._merge.promise(rank.number, self._stage.host.now_ns())
            for trigger in self._triggers:
                rank.send(trigger)
        self._stage.mailbox.put(ReplicaUp(*replica, addresses))

    def _kill(self, role: Role, index: int) -> None:
        stage, crew = self._stage, self._stage.live[role, index]
        self._doomed |= dict.fromkeys(crew, stage.host.now_ns())

        async def kill() -> None:
            await stage.kill((role, index))
            died_ns = max(self._doomed[rank] for rank in crew)
            self._merge.add(died_ns, ROUTER, ReplicaKilled(role, index))
            for rank in crew:
                self._merge.forget(rank.number)
            stage.mailbox.put(ReplicaDown(role, index))

        self._killings[role, index] = asyncio.ensure_future(kill())

    def _restart(self, role: Role, index: int) -> None:
        async def restart() -> None:
            await asyncio.shield(self._killings[role, index])
            self._start((role, index))

        self._stage.host.spawn("fault", restart())


def _with_real_latency(deployment: Deployment) -> Deployment:
    link = replace(deployment.scenario.link, latency_us=_REAL_LATENCY_US)
    return replace(deployment, scenario=replace(deployment.scenario, link=link))


def _skipped_checks(deployment: Deployment) -> tuple[str, ...]:
    if deployment.model.is_toy:
        return ("KV provenance (wrong KV still shows, as a wrong token)",)
    return ("KV provenance", "tokens against an oracle, which only `model: toy` has")
