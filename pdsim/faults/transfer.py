"""Slow and failed writes, and bootstrap servers that do not answer."""

from collections import Counter
from collections.abc import Awaitable, Generator
from typing import Any

from pdsim.core.events import FaultStarted
from pdsim.core.keys import ns_from_ms
from pdsim.core.messages import Address
from pdsim.core.metadata import Metadata
from pdsim.core.ports import SILENT, KVWrite, RankPorts
from pdsim.faults.schedule import Schedule, is_about, matches
from pdsim.scenario import faults
from pdsim.scenario.topology import Place

WRITE_KINDS = (faults.DelayWrite, faults.FailWrite, faults.Partition)
ROUTE_KINDS = (faults.FailLookup, faults.Partition)


class _Failed:
    def __await__(self) -> Generator[Any, Any, bool]:
        yield from ()
        return False


class FaultyTransport:
    def __init__(self, schedule: Schedule, place: Place, ports: RankPorts) -> None:
        self._schedule = schedule
        self._place = place
        self._ports = ports
        self._spent: set[int] = set()

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool]:
        extra_ns = self._disturb("kv", to, write.rid)
        if extra_ns is None:
            return _Failed()
        return self._ports.transport.write_kv(to, write, delay_ns + extra_ns)

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool]:
        extra_ns = self._disturb("metadata", to, rid)
        if extra_ns is None:
            return _Failed()
        transport = self._ports.transport
        return transport.write_metadata(to, rid, source_slot, target_slot, delay_ns + extra_ns)

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None:
        self._ports.transport.store_metadata(slot, metadata)

    def load_metadata(self, slot: int) -> Metadata | None:
        return self._ports.transport.load_metadata(slot)

    def _disturb(self, part: str, to: Address, rid: int) -> int | None:
        """The write's delay, or None if it fails."""
        schedule, now_ns = self._schedule, self._ports.host.now_ns()
        target, delay_ns = schedule.deployment.place(to.node), 0
        if schedule.cut_off_ns(self._place, target, now_ns):
            return None
        for index, fault in schedule.started(faults.WriteFault, now_ns):
            if (
                fault.part == part
                and index not in self._spent
                and is_about(fault.request, rid)
                and matches(fault.rank, self._place.rank)
                and matches(fault.to_rank, target.rank)
            ):
                if not isinstance(fault, faults.DelayWrite):
                    self._spent.add(index)
                    self._ports.emit(FaultStarted(index, 0, rid))
                    return None
                delay_ns += ns_from_ms(fault.by_ms)
                self._ports.emit(FaultStarted(index, delay_ns, rid))
        return delay_ns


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
