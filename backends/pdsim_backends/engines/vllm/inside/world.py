"""The simulated world's clock, links and faults, with vLLM's engines as its replicas."""

import logging
import time
from collections.abc import Callable

from pdsim.core import events
from pdsim.core.errors import InputError
from pdsim.core.findings import Stuck, Wait
from pdsim.core.keys import Role, ns_from_s
from pdsim.core.ports import RankPorts
from pdsim.engine.parts import LegOrder
from pdsim.engine.router import Leg, Router
from pdsim.judge.judge import Judge
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import LAST, Stopped, Task
from pdsim.sim.world import World
from pdsim_backends.engines.vllm.arguments import lease_s
from pdsim_backends.engines.vllm.inside import leaks
from pdsim_backends.engines.vllm.inside.errors import as_crash
from pdsim_backends.engines.vllm.inside.evidence import Evidence
from pdsim_backends.engines.vllm.inside.network import Network
from pdsim_backends.engines.vllm.inside.process import Process
from pdsim_backends.engines.vllm.inside.replica import Replica
from pdsim_backends.engines.vllm.life_cycle import LEASE_EXPIRED
from pdsim_backends.engines.vllm.profile import LEAVES_PREFILL

_LAST_STEPS_S = 0.1
_BEFORE_THE_ENGINES = (
    faults.Abort,
    faults.FlushCache,
    faults.DelayLeg,
    faults.LoseLeg,
    faults.RefuseLeg,
)


class PrefillFirstRouter(Router):
    def leg_order(self) -> LegOrder:
        return ("prefill",), ("decode",)

    def abort_leg(self, rid: int, role: Role, leg: Leg) -> None:
        if role == "decode" or not (self.deployment.scenario.stand_ins or {}).get(LEAVES_PREFILL):
            super().abort_leg(rid, role, leg)


class VllmWorld(World):
    def __init__(
        self, deployment: Deployment, judge: Judge, is_real: bool, evidence: Evidence | None
    ) -> None:
        super().__init__(deployment, judge, multi_steps=False, computes_tokens=False)
        self.replicas: dict[tuple[Role, int], Replica] = {}
        self._network, self._evidence = Network(is_real), evidence
        self._lease_ns = ns_from_s(lease_s(deployment))
        self._processes: list[Process] = []  # the dead too, whose memory a read may still name
        self._is_upset = False  # by a fault that may keep a notification from prefill
        self._has_late_messages = False
        self._first_strikes_end_ns: dict[int, int] = {}  # by fault
        self.kernel.call(judge.patience_ns, LAST, self._watch_retries, None)

    def start_rank(self, place: Place, ports: RankPorts) -> None:
        process = Process(place, ports, self._on_engine_error)
        process.parts |= {Network: self._network, Judge: self.judge}
        self._processes.append(process)
        self._network.alive.add(process)
        if place.rank == (size := place.layout.world_size) - 1:
            replica = Replica(self.deployment, self._processes[-size:], self._on_lease_end)
            self.replicas[place.role, place.replica] = replica
            if self._evidence:
                self._evidence.follow(replica)

    def kill(self, role: Role, replica: int) -> None:
        self._network.alive.difference_update(self.replicas.pop((role, replica)).ranks)
        super().kill(role, replica)

    def holds_unseen_work(self) -> bool:
        """An engine that keeps stepping for no request is left to the last checks."""
        is_recent = self.kernel.now_ns - self._last_news_ns() < self._lease_ns
        return is_recent and any(replica.has_work for replica in self.replicas.values())

    def waits(self, since_ns: int) -> list[Wait]:
        return [wait for replica in self.replicas.values() for wait in replica.waits(since_ns)]

    def stuck(self) -> list[Stuck]:
        """Decode's first, since its heartbeats are what keeps a lease alive."""
        replicas = (replica for _, replica in sorted(self.replicas.items()))
        return [each for replica in replicas for each in replica.stuck()]

    def work_seen(self) -> object:
        """It stands still only while vLLM spins. Starting, and NIXL itself, may take a while."""
        may_be_slow = self._network.is_real or not all(r.core for r in self.replicas.values())
        return sum(each.switches for each in self._processes), may_be_slow and time.process_time()

    def on_event(self, at_ns: int, node: int, event: events.Event) -> None:
        if type(event) is events.FaultStarted:
            fault = self.deployment.scenario.faults[event.index]
            self._is_upset |= not isinstance(fault, _BEFORE_THE_ENGINES)
            self._has_late_messages |= hasattr(fault, "message")
            self._first_strikes_end_ns.setdefault(event.index, at_ns + event.for_ns)

    def check_at_rest(self) -> None:
        """An idle engine polls nothing, so one more client comes; but that could hide a leak."""
        self._check(leaks.held_blocks)
        for replica in self.replicas.values():
            replica.leader.host.spawn("visitor", replica.take_a_visitor())
        env, end_ns = self.kernel.env, self.kernel.now_ns + ns_from_s(_LAST_STEPS_S)
        while not self.judge.finding and env.peek() <= end_ns:
            env.step()
        self._check(leaks.kept_entries)

    def conclude(self) -> None:
        if self._network.unsupported:
            raise InputError(self._network.unsupported)
        if self._has_late_messages:  # one heartbeat or handshake serves many requests
            self.judge.excused.update(request.id for request in self._network.requests.values())

    def _watch_retries(self, _: None) -> None:
        """A late message is late each time it is sent again, so the judge would wait for ever."""
        judge, now_ns = self.judge, self.kernel.now_ns
        quiet_ns = now_ns - max(judge.last_progress_ns(), 0, *self._first_strikes_end_ns.values())
        if self._has_late_messages and quiet_ns > 2 * judge.patience_ns and not judge.is_idle():
            judge.hang(now_ns, [], self.stuck())
        self.kernel.call(judge.patience_ns, LAST, self._watch_retries, None)

    def _last_news_ns(self) -> int:
        return max(self.judge.last_progress_ns(), self.judge.faults_end_ns)

    def _check(self, find: Callable[[Replica], events.Violated | None]) -> None:
        for replica in self.replicas.values():
            if not self.judge.finding and (violated := find(replica)):
                replica.leader.ports.emit(violated)

    def _on_lease_end(self, replica: Replica, rid: int, since_ns: int) -> None:
        now_ns, emit = self.kernel.now_ns, replica.leader.ports.emit
        heard_ns = self._network.notified_ns.get(rid, -self._lease_ns)
        if now_ns - since_ns < self._lease_ns * 0.9 or now_ns - heard_ns < self._lease_ns // 4:
            return
        emit(events.Reached(LEASE_EXPIRED, rid))
        arrived_ns = self._network.reached_decode.get(rid, now_ns)
        if not self._is_upset and arrived_ns - since_ns < self._lease_ns // 2:
            how = "although decode had read them" if heard_ns >= 0 else "and decode never said so"
            emit(
                events.Violated(
                    "leak",
                    "prefill frees blocks once decode needs them no more",
                    f"request {rid} kept its blocks until its lease ran out, {how}",
                )
            )

    def _on_engine_error(self, process: Process, error: BaseException) -> None:
        if process not in self._network.alive:
            return
        replica = self.replicas[process.place.role, process.place.replica]
        crashed = as_crash(error, is_starting=not replica.core)
        with process.entered():
            logger = logging.getLogger("vllm.v1.engine.core")
            logger.error("EngineCore encountered a fatal error.", exc_info=error)
        process.ports.emit(crashed)

    def _on_error(self, task: Task, error: BaseException) -> None:
        """vLLM's errors are caught in its threads, so any other must not pass for a finding."""
        if not isinstance(error, Stopped):
            raise error
        super()._on_error(task, error)

    def close(self) -> None:
        self._network.alive.clear()
        super().close()
