"""A scheduler that is paused or slow, a clock that jumps or drifts, and sends that block.

A pause takes hold before the scheduler's next iteration or collective. Its transfer workers, its
stream and its bootstrap server go on, as they do behind a stuck scheduler thread.
"""

from collections.abc import Sequence

from pdsim.core.batch import Horizon, MultiStepOutput, Turn
from pdsim.core.events import FaultStarted
from pdsim.core.keys import ns_from_ms
from pdsim.core.messages import Message
from pdsim.core.ports import Group, NodePorts
from pdsim.faults.schedule import Schedule, hits
from pdsim.scenario import faults
from pdsim.scenario.topology import Place

KINDS = (faults.Pause, faults.Slow, faults.ClockSkew, faults.ClockDrift)


class FaultyHost:
    def __init__(self, schedule: Schedule, place: Place, ports: NodePorts) -> None:
        host, self._emit = ports.host, ports.emit
        self.sleep, self.spawn, self.wake = host.sleep, host.spawn, host.wake
        self.signal, self.lock = host.signal, host.lock
        self._schedule = schedule
        self._place = place
        self._host = host
        self._skew_ns = 0
        self._drifts: list[tuple[int, float]] = []  # since when, and the share that it gains
        # Each changes what polling would do, so a parked rank has to look when one comes.
        self._to_come = [
            index
            for index, fault in enumerate(schedule.faults)
            if isinstance(fault, KINDS) and hits(fault, place)
        ]
        for index in self._to_come:
            schedule.on_trigger.setdefault(index, []).append(host.wake)

    def now_ns(self) -> int:
        if self._to_come:
            self._begin_due()
        return self._reading_at(self._host.now_ns())

    async def rest(
        self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None
    ) -> MultiStepOutput | None:
        schedule = self._schedule
        self._begin_due()
        due_ns = [
            schedule.starts_ns[index] for index in self._to_come if index in schedule.starts_ns
        ]
        due_ns += [] if deadline_ns is None else [self._time_of(deadline_ns)]
        # While iterations are lengthened, they leave the grid on which a parked rank would wake.
        quiet = quiet and not any(
            schedule.time_left_ns(kind, self._place, self._host.now_ns())
            for kind in (faults.Slow, faults.Pause)
        )
        stepped = await self._host.rest(quiet, min(due_ns, default=None), horizon)
        now_ns = self._host.now_ns()
        for index, fault in schedule.started(faults.Slow, now_ns):
            left_ns = schedule.starts_ns[index] + ns_from_ms(fault.for_ms) - now_ns
            if hits(fault, self._place) and left_ns > 0:
                await self._host.sleep(min(ns_from_ms(fault.by_ms), left_ns))
        await self.sit_out_pause()
        return stepped

    async def sit_out_pause(self) -> None:
        while left_ns := self._schedule.time_left_ns(
            faults.Pause, self._place, self._host.now_ns()
        ):
            await self._host.sleep(left_ns)

    def _reading_at(self, true_ns: int) -> int:
        reading_ns = true_ns + self._skew_ns
        for since_ns, share in self._drifts:
            reading_ns += int(share * (true_ns - since_ns))
        return reading_ns

    def _time_of(self, reading_ns: int) -> int:
        """When the clock first shows this much."""
        now_ns = self._host.now_ns()
        rate = max(0.01, 1 + sum(share for _, share in self._drifts))
        true_ns = now_ns + int((reading_ns - self._reading_at(now_ns)) / rate)
        return true_ns - 4 * len(self._drifts)  # early by the roundings: it only looks again

    def _begin_due(self) -> None:
        """The rank records a clock's fault, so that the judge hears of it before any timeout."""
        schedule, now_ns = self._schedule, self._host.now_ns()
        for index in [i for i in self._to_come if schedule.starts_ns.get(i, now_ns + 1) <= now_ns]:
            self._to_come.remove(index)
            fault = schedule.faults[index]
            if isinstance(fault, faults.ClockSkew):
                self._skew_ns += ns_from_ms(fault.by_ms)
                self._emit(FaultStarted(index))
            elif isinstance(fault, faults.ClockDrift):
                self._drifts.append((schedule.starts_ns[index], fault.percent / 100))
                self._emit(FaultStarted(index))


class FaultyGroup:
    def __init__(self, schedule: Schedule, host: FaultyHost, group: Group) -> None:
        self.size, self.rank = group.size, group.rank
        self._schedule = schedule
        self._host = host
        self._group = group

    async def broadcast(self, tag: str, messages: list[Message]) -> list[Message]:
        await self._host.sit_out_pause()
        return await self._group.broadcast(tag, messages)

    async def all_reduce_min(self, tag: str, votes: list[int], rids: Sequence[int]) -> list[int]:
        await self._host.sit_out_pause()
        return await self._group.all_reduce_min(tag, votes, rids)

    async def all_gather(self, tag: str, values: list[int]) -> list[list[int]]:
        await self._host.sit_out_pause()
        return await self._group.all_gather(tag, values)

    async def send(self, to: int, turn: Turn, blocking: bool = False) -> None:
        await self._host.sit_out_pause()
        blocking = blocking or any(
            self._schedule.started(faults.BlockingSends, self._host.now_ns())
        )
        await self._group.send(to, turn, blocking)

    async def recv(self, source: int) -> Turn:
        return await self._group.recv(source)
