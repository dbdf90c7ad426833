"""Slow and failed writes and reads, and bootstrap servers that do not answer."""

from collections import Counter
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

from msgspec.structs import replace

from pdsim.core.events import FaultStarted
from pdsim.core.keys import ns_from_ms, ns_from_s
from pdsim.core.messages import Address
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages
from pdsim.core.ports import SILENT, KVWrite, RankPorts
from pdsim.faults.schedule import Schedule, is_about, matches
from pdsim.scenario import faults
from pdsim.scenario.topology import Place

WRITE_KINDS = (faults.WriteFault, faults.Partition)
ROUTE_KINDS = (faults.FailLookup, faults.Partition)


class _Outcome:
    def __init__(self, outcome: bool | None) -> None:
        self._outcome = outcome

    def __await__(self) -> Generator[Any, Any, bool | None]:
        yield from ()
        return self._outcome


class FaultyTransport:
    def __init__(self, schedule: Schedule, place: Place, ports: RankPorts) -> None:
        self._schedule = schedule
        self._place = place
        self._ports = ports
        self._spent: set[int] = set()
        self._writes: Counter[tuple[str, int, int]] = Counter()  # by part, node and rid

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        start = partial(self._ports.transport.write_kv, to)
        return self._disturb_kv(to, write, start, delay_ns)

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        start = partial(self._ports.transport.write_metadata, to, rid, source_slot, target_slot)
        return self._disturb("metadata", to, rid, start, delay_ns)

    def read_kv(self, owner: Address, read: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        start = partial(self._ports.transport.read_kv, owner)
        return self._disturb_kv(owner, read, start, delay_ns)

    def read_metadata(
        self, owner: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        start = partial(self._ports.transport.read_metadata, owner, rid, source_slot, target_slot)
        return self._disturb("metadata", owner, rid, start, delay_ns)

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None:
        self._ports.transport.store_metadata(slot, metadata)

    def load_metadata(self, slot: int) -> Metadata | None:
        return self._ports.transport.load_metadata(slot)

    def _disturb_kv(
        self,
        peer: Address,
        write: KVWrite,
        start: Callable[[KVWrite, int], Awaitable[bool | None]],
        delay_ns: int,
    ) -> Awaitable[bool | None]:
        def start_late(lands_ns: int) -> Awaitable[bool | None]:
            return start(replace(write, has_crossed_link=True), lands_ns)

        return self._disturb("kv", peer, write.rid, partial(start, write), delay_ns, start_late)

    def _disturb(
        self,
        part: str,
        to: Address,
        rid: int,
        start: Callable[[int], Awaitable[bool | None]],
        delay_ns: int,
        start_late: Callable[[int], Awaitable[bool | None]] | None = None,
    ) -> Awaitable[bool | None]:
        schedule, now_ns = self._schedule, self._ports.host.now_ns()
        source, target = self._place, schedule.deployment.place(to.node)
        if source.role == "decode":  # a read, whose ranks a fault names as it does a write's
            source, target = target, source
        if schedule.cut_off_ns(source, target, now_ns):
            return _Outcome(False)
        self._writes[part, to.node, rid] += 1
        for index, fault in schedule.started(faults.WriteFault, now_ns):
            if not (
                fault.part == part
                and index not in self._spent
                and is_about(fault.request, rid)
                and matches(fault.rank, source.rank)
                and matches(fault.to_rank, target.rank)
            ):
                continue
            if isinstance(fault, faults.DelayWrite):
                if matches(fault.chunk, self._writes[part, to.node, rid]):
                    delay_ns += ns_from_ms(fault.by_ms)
                    self._ports.emit(FaultStarted(index, delay_ns, rid))
                continue
            self._spent.add(index)
            if not isinstance(fault, faults.TimeoutWrite):
                self._ports.emit(FaultStarted(index, 0, rid))
                return _Outcome(False)
            # Whoever heeds the timeout waits as long as such a write may take.
            lands_ns = ns_from_ms(fault.by_ms)
            limit_ns = ns_from_s(schedule.deployment.scenario.timeouts.late_write_s)
            self._ports.emit(FaultStarted(index, max(lands_ns, limit_ns), rid))
            self._ports.host.spawn("fault", _see_out((start_late or start)(lands_ns)))
            return _Outcome(None)
        return start(delay_ns)


async def _see_out(write: Awaitable[bool | None]) -> None:
    await write


class FaultyRoutes:
    def __init__(self, schedule: Schedule, place: Place, ports: RankPorts) -> None:
        self._schedule = schedule
        self._place = place
        self._ports = ports
        self._failures: Counter[int] = Counter()

    def register(self) -> Awaitable[None]:
        return self._ports.routes.register()

    async def lookup(self, replica: int, timeout_ns: int | None) -> tuple[Address, ...] | None:
        for index, fault in self._schedule.started(faults.FailLookup, self._ports.host.now_ns()):
            if matches(fault.rank, self._place.rank) and self._failures[index] < fault.times:
                self._failures[index] += 1
                self._ports.emit(FaultStarted(index))
                return None
        if await self._gets_through(replica, timeout_ns):
            return await self._ports.routes.lookup(replica, timeout_ns)
        return None

    async def probe(self, replica: int, timeout_ns: int) -> int:
        if await self._gets_through(replica, timeout_ns):
            return await self._ports.routes.probe(replica, timeout_ns)
        return SILENT

    async def _gets_through(self, replica: int, timeout_ns: int | None) -> bool:
        host, server = self._ports.host, self._schedule.deployment.replica("prefill", replica)[0]
        cut_off_ns = self._schedule.cut_off_ns(self._place, server, host.now_ns())
        if cut_off_ns:
            await host.sleep(cut_off_ns if timeout_ns is None else min(cut_off_ns, timeout_ns))
        return timeout_ns is None or cut_off_ns < timeout_ns


class FaultyExecutor:
    def __init__(self, schedule: Schedule, place: Place, ports: RankPorts) -> None:
        executor = ports.executor
        self.launch, self.offload, self.restore = (
            executor.launch,
            executor.offload,
            executor.restore,
        )
        self._schedule = schedule
        self._place = place
        self._ports = ports

    def copy(self, rid: int, source: Pages, target: Pages, delay_ns: int = 0) -> Awaitable[None]:
        for index, fault in self._schedule.started(faults.DelayWrite, self._ports.host.now_ns()):
            is_aimed = is_about(fault.request, rid) and matches(fault.rank, self._place.rank)
            if fault.part == "host" and is_aimed:
                delay_ns += ns_from_ms(fault.by_ms)
                self._ports.emit(FaultStarted(index, delay_ns, rid))
        return self._ports.executor.copy(rid, source, target, delay_ns)
