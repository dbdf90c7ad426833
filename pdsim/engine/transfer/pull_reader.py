"""Decode's end of a pull transfer: it keeps the lease alive, reads, and gives the lease up.

It trusts no clock and no heartbeat to have kept prefill's pages in place. After the KV it reads
each source's metadata slot: one that still names the room shows that they were never freed.
"""

from collections.abc import Awaitable
from typing import Any

from pdsim.core.events import ReadEnded, ReadStarted
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Address, HeadSlice, Heartbeat, KVPoll, Notification
from pdsim.core.pages import cut, page_count
from pdsim.core.placement import travelling
from pdsim.core.ports import KVWrite, Signal
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.transfer.routed_end import RoutedEnd, RoutedTransfer

_HEARTBEATS_PER_LEASE = 6


class Read(RoutedTransfer):
    def __init__(self, req: DecodeReq, opened_ns: int) -> None:
        super().__init__(req, opened_ns)
        assert req.leg.lease, "the router opened decode's leg without a lease"
        self.lease = req.leg.lease
        self.is_started = False
        self.is_reading = False  # something may still land in its pages or its slot
        self.is_read = False  # and it was found to be the request's own
        self.is_notified = False
        self.has_timed_out = False


class KVReader(RoutedEnd[Read]):
    kind = Read

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        keys = scheduler.deployment.scenario.transfer
        self.lease_ns = ns_from_s(keys.lease_s)
        self.recomputes = keys.recomputes
        self.__is_renewing = False

    # The lease

    def open(self, req: DecodeReq) -> None:
        super().open(req)
        if self.scheduler.is_leader and not self.__is_renewing:
            self.__is_renewing = True
            self.ports.host.spawn("lease renewal", self.keep_renewing())

    async def keep_renewing(self) -> None:
        """In a task of its own, so that an idle or a slow scheduler loses no lease."""
        while self.transfers:
            await self.ports.host.sleep(self.lease_ns // _HEARTBEATS_PER_LEASE)
            self.renew()
        self.__is_renewing = False

    def renew(self) -> None:
        by_holder: dict[Address, list[int]] = {}
        for read in self.transfers.values():
            if self.wants_lease(read):
                by_holder.setdefault(read.lease.holder, []).append(read.req.rid)
        for holder, rids in by_holder.items():
            self.scheduler.courier.post(holder, Heartbeat(tuple(rids)))

    def wants_lease(self, read: Read) -> bool:
        """Even once this rank has read, since another may not have."""
        return not read.failure

    def notify(self, read: Read) -> None:
        """The lease names its holder, so this needs no routes.

        One rank's failure makes every rank's read useless, so that rank speaks for all.
        """
        if not read.is_notified and not read.is_peer_dead:
            read.is_notified, me = True, self.ports.mailbox.address
            readers = 1 if read.failure else self.scheduler.place.layout.attn_tp_size
            self.scheduler.courier.post(read.lease.holder, Notification(read.req.rid, me, readers))

    # Reading

    def start_transfer(self, req: DecodeReq) -> None:
        read = self.transfers[req.room]
        read.is_started, read.timer_started_ns = True, self.ports.host.now_ns()
        if not read.failure:
            read.is_reading = True
            self.ports.host.spawn("reader", self.pull(read))

    async def pull(self, read: Read) -> None:
        assert read.routes
        sources = [
            (read.routes[source.rank], source.heads)
            for source in self.sources_of(read.req)
            if source.heads
        ]
        reads = [(owner, each) for owner, heads in sources for each in self.reads_for(read, heads)]
        await self.read_kv(read, reads)
        # With nothing to read, the first token is all that it needs, and any source has that.
        for owner, _ in sources if reads else sources[-1:]:
            if not read.failure:
                await self.check_lease(read, owner)
        read.is_reading, read.is_read = False, not read.failure
        self.notify(read)
        self.scheduler.wake()

    def reads_for(self, read: Read, heads: HeadSlice) -> list[KVWrite]:
        """From one source. The whole pages that decode has cached stay where they are."""
        req, lease = read.req, read.lease
        ours, placement = (
            cut(req.pages, 0, page_count(lease.pages)),
            self.scheduler.kv.placement(req),
        )
        source, target = travelling(lease.pages, lease.placement, ours, placement, 0, is_last=True)
        return [KVWrite(req.rid, source, target, heads)] if source else []

    async def read_kv(self, read: Read, reads: list[tuple[Address, KVWrite]]) -> None:
        started = []
        for owner, each in reads:
            self.ports.emit(ReadStarted(each.rid, owner.node, "kv", each.target))
            started.append((owner, self.ports.transport.read_kv(owner, each)))
        await self.await_reads(read, "kv", started)

    async def check_lease(self, read: Read, owner: Address) -> None:
        """This also brings the first token."""
        rid, slot = read.req.rid, read.req.slot
        assert slot is not None
        self.ports.emit(ReadStarted(rid, owner.node, "metadata", ((slot, 1),)))
        started = self.ports.transport.read_metadata(owner, rid, read.lease.slot, slot)
        await self.await_reads(read, "metadata", [(owner, started)])
        if not read.failure and self.metadata(read.req) is None:
            self.on_lease_gone(read)

    async def await_reads(
        self, read: Read, part: str, started: list[tuple[Address, Awaitable[bool | None]]]
    ) -> None:
        """Until none of them can land any more."""
        host, outwaited = self.ports.host, None
        for owner, landing in started:
            if (ok := await landing) is None:
                outwaited = host.signal("late read")
                host.spawn("late read", self.__outwait_read(outwaited))
            self.ports.emit(ReadEnded(read.req.rid, owner.node, part, ok))
            if not ok:
                self.on_read_failed(read)
        if outwaited:
            self.scheduler.reach("lease_read_timed_out", read.req.rid)
            await outwaited.wait()

    async def __outwait_read(self, outwaited: Signal) -> None:
        """By a sleep and not by the clock, which may jump."""
        await self.ports.host.sleep(ns_from_s(self.timeouts.late_write_s))
        outwaited.set()

    def on_read_failed(self, read: Read) -> None:
        self.scheduler.reach("lease_read_failed", read.req.rid)
        self.fail(read, "a read from prefill failed")
        self.scheduler.wake()

    def on_lease_gone(self, read: Read) -> None:
        self.scheduler.reach("lease_found_gone", read.req.rid)
        self.fail(read, "the lease ended before the KV was read")

    # What the scheduler asks

    def poll(self, req: DecodeReq) -> int:
        read = self.transfers[req.room]
        if read.is_read:
            return KVPoll.SUCCESS
        if read.failure and not self.recomputes:
            return KVPoll.FAILED
        if not read.is_started and (read.routes or read.failure):
            return KVPoll.WAITING_FOR_INPUT
        if read.failure and (read.has_timed_out or not read.is_reading):
            return KVPoll.FAILED
        if self.is_overdue(read):
            read.has_timed_out, self.scheduler.changed = read.is_started, True
            self.fail(read, "timed out waiting for prefill")
            return self.poll(req)
        return KVPoll.TRANSFERRING if read.is_started else KVPoll.BOOTSTRAPPING

    def is_overdue(self, read: Read) -> bool:
        rid, started_ns = read.req.rid, read.timer_started_ns
        return self.scheduler.times_out(rid, "waiting", started_ns, self.waiting_timeout_ns)

    def fail(self, transfer: Read, reason: str) -> None:
        """Prefill need not wait for a read whose result will be thrown away."""
        super().fail(transfer, reason)
        self.notify(transfer)

    def cancel(self, req: DecodeReq) -> None:
        if read := self.transfers.get(req.room):
            if read.is_reading:
                self.scheduler.reach("lease_cancelled_during_read", req.rid)
            self.fail(read, "decode gave up")

    def is_settled(self, req: DecodeReq) -> bool:
        return not self.transfers[req.room].is_reading

    def needs(self, req: DecodeReq) -> str | None:
        read = self.transfers.get(req.room)
        if read is None:
            return None
        return "its reads to end" if read.is_reading else "to be polled: no read is under way"
