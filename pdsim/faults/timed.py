"""The faults that happen at a moment. The router's node sets them off and records them."""

from collections.abc import Callable

from pdsim.core.events import FaultStarted, ReplicaKilled
from pdsim.core.keys import Role, ns_from_ms
from pdsim.engine.router import Router
from pdsim.faults.schedule import Schedule
from pdsim.scenario import faults

ReplicaAction = Callable[[Role, int], None]


class TimedFaults:
    def __init__(
        self, schedule: Schedule, router: Router, kill: ReplicaAction, restart: ReplicaAction
    ) -> None:
        self._schedule = schedule
        self._router = router
        self._host, self._emit = router.ports.host, router.ports.emit
        self._kill = kill
        self._restart = restart
        self._epochs_killed: set[tuple[Role, int, int]] = set()

    def start(self) -> None:
        for index, fault in enumerate(self._schedule.faults):
            if isinstance(fault, faults.ClockSkew | faults.ClockDrift):
                continue  # the rank whose clock it is records it
            if isinstance(fault, faults.Abort | faults.ReplicaFault | faults.BlockingSends):
                self._host.spawn("fault", self._run(index, fault))

    async def _run(self, index: int, fault: faults.BaseFault) -> None:
        if index not in self._schedule.starts_ns:
            triggered = self._host.signal("anchor")
            self._schedule.on_trigger.setdefault(index, []).append(triggered.set)
            await triggered.wait()
        # At least a moment, so that a request that arrives at the same time comes first.
        await self._host.sleep(max(1, self._schedule.starts_ns[index] - self._host.now_ns() + 1))
        match fault:
            case faults.Abort():
                if fault.request in self._router.samples:
                    self._emit(FaultStarted(index, 0, fault.request))
                    self._router.abort(fault.request)
            case faults.Crash():
                await self._crash(index, fault)
            case faults.FlushCache():
                self._emit(FaultStarted(index))
                self._router.control("flush_cache", fault.role, fault.replica)
            case faults.HealthCheck():
                self._emit(FaultStarted(index))
                self._router.control("health_check", fault.role, fault.replica)
            case _:
                self._emit(FaultStarted(index, ns_from_ms(getattr(fault, "for_ms", 0))))

    async def _crash(self, index: int, fault: faults.Crash) -> None:
        ranks = self._router.ranks[fault.role].get(fault.replica)
        if (
            not ranks
            or (life := (fault.role, fault.replica, ranks[0].epoch)) in self._epochs_killed
        ):
            return
        self._epochs_killed.add(life)
        self._emit(FaultStarted(index))
        self._emit(ReplicaKilled(fault.role, fault.replica))
        self._kill(fault.role, fault.replica)
        if fault.restart_after_ms is not None:
            await self._host.sleep(ns_from_ms(fault.restart_after_ms))
            self._restart(fault.role, fault.replica)
