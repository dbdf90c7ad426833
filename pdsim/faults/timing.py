"""A scheduler that is paused or slow, a clock that jumps, and sends that block.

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


class FaultyHost:
    def __init__(self, schedule: Schedule, place: Place, ports: NodePorts) -> None:
        host, self._emit = ports.host, ports.emit
        self.sleep, self.spawn, self.wake = host.sleep, host.spawn, host.wake
        self.signal, self.lock = host.signal, host.lock
        self._schedule = schedule
        self._place = place
        self._host = host
        # A jump can bring a deadline past, so a parked rank has to look when one comes.
        self._skew_ns = 0
        self._skews_to_come = [
            index
            for index, fault in enumerate(schedule.faults)
            if isinstance(fault, faults.ClockSkew) and hits(fault, place)
        ]
        for index in self._skews_to_come:
            schedule.on_trigger.setdefault(index, []).append(host.wake)

    def now_ns(self) -> int:
        if self._skews_to_come:
            self._jump()
        return self._host.now_ns() + self._skew_ns

    async def rest(
        self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None
    ) -> MultiStepOutput | None:
        self._jump()
        if deadline_ns is not None:
            deadline_ns -= self._skew_ns
        for index in self._skews_to_come:
            if (start_ns := self._schedule.starts_ns.get(index)) is not None:
                deadline_ns = start_ns if deadline_ns is None else min(deadline_ns, start_ns)
        stepped = await self._host.rest(quiet, deadline_ns, horizon)
        schedule, now_ns = self._schedule, self._host.now_ns()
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

    def _jump(self) -> None:
        """The rank records it, so that the judge hears of it before any timeout that it causes."""
        for index, fault in self._schedule.started(faults.ClockSkew, self._host.now_ns()):
            if index in self._skews_to_come:
                self._skews_to_come.remove(index)
                self._skew_ns += ns_from_ms(fault.by_ms)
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
