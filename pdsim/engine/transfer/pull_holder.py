"""Prefill's end of a pull transfer: it keeps a computed prompt under a lease, for decode to read.

The leader alone times a lease and hears of its end; the other ranks follow its vote. A rank wipes
the request's metadata slot as it frees the pages, which is how a reader can tell that they went.
"""

from typing import Any, ClassVar

from pdsim.core.events import Acquired, Released
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Heartbeat, KVPoll, Lease, LegEnded, Message, Notification
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.transfer.ends import PrefillEnd


class Hold:
    """A computed prompt, on one rank."""

    def __init__(self, req: PrefillReq, slot: int) -> None:
        self.req = req
        self.slot = slot
        self.renewed_ns: int | None = None  # None until the lease is granted
        self.notified: set[int] = set()  # the nodes that have no more use for it
        self.is_read = False
        self.failure: str | None = None


class KVHolder(PrefillEnd):
    request_tables: ClassVar[tuple[str, ...]] = ("holds", "_KVHolder__rids")

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.lease_ns = ns_from_s(scheduler.deployment.scenario.transfer.lease_s)
        self.holds: dict[int, Hold] = {}  # by rid
        self.__rids: dict[int, int] = {}  # by room

    def open(self, req: PrefillReq) -> None:
        """Nothing is asked of decode before the prompt is computed."""

    def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
        if is_last:
            assert req.slot is not None
            self.holds[req.rid], self.__rids[req.room] = Hold(req, req.slot), req.rid
            self.ports.emit(Acquired("leases", req.rid))

    def on_computed(self, req: PrefillReq) -> None:
        hold = self.holds[req.rid]
        if hold.renewed_ns is None and self.scheduler.is_leader:
            self.grant(hold)

    def grant(self, hold: Hold) -> None:
        """This ends the leg, and the router passes the lease on to decode."""
        hold.renewed_ns, self.scheduler.changed = self.ports.host.now_ns(), True
        ended = LegEnded(hold.req.rid, "prefill", "completed", lease=self.lease_for(hold))
        self.scheduler.courier.post(self.ports.router, ended)

    def lease_for(self, hold: Hold) -> Lease:
        """Every rank has taken the same pages and slot, since all made the same decisions."""
        placement = self.scheduler.kv.placement(hold.req)
        return Lease(self.ports.mailbox.address, hold.req.pages, hold.slot, placement)

    def on_message(self, message: Message) -> None:
        if isinstance(message, Heartbeat):
            self.on_heartbeat(message)
        elif isinstance(message, Notification):
            self.on_notification(message)

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        for rid in heartbeat.rids:
            if hold := self.holds.get(rid):
                self.scheduler.reach("lease_renewed", rid)
                hold.renewed_ns = self.scheduler.now_ns

    def on_notification(self, notification: Notification) -> None:
        if hold := self.holds.get(notification.rid):
            hold.notified.add(notification.sender.node)
            hold.is_read |= len(hold.notified) >= notification.expected

    def poll(self, req: PrefillReq) -> int:
        hold = self.holds.get(req.rid)
        if hold is None:
            return KVPoll.WAITING_FOR_INPUT
        if hold.is_read or not self.scheduler.is_leader:
            return KVPoll.SUCCESS
        if not hold.failure and self.has_expired(hold):
            hold.failure = "the lease ran out"
        return KVPoll.FAILED if hold.failure else KVPoll.TRANSFERRING

    def has_expired(self, hold: Hold) -> bool:
        """By this rank's own clock, and only after the heartbeats that were waiting."""
        since_ns = hold.renewed_ns
        return since_ns is not None and self.scheduler.times_out(
            hold.req.rid, "lease", since_ns, self.lease_ns
        )

    def failure_of(self, req: PrefillReq) -> str | None:
        hold = self.holds.get(req.rid)
        return hold.failure if hold else None

    def give_up(self, req: PrefillReq) -> None:
        hold = self.holds.get(req.rid)
        if hold and hold.renewed_ns is not None and not hold.failure:
            self.scheduler.reach("lease_revoked", req.rid)

    def is_settled(self, req: PrefillReq) -> bool:
        """A read may be under way, but its reader will find the slot wiped."""
        return True

    def close(self, number: int) -> None:
        if (rid := self.__rids.pop(number, None)) is not None:
            self.wipe(self.holds.pop(rid))
            self.ports.emit(Released("leases", rid))

    def wipe(self, hold: Hold) -> None:
        self.ports.transport.store_metadata(hold.slot, None)

    def needs(self, req: PrefillReq) -> str | None:
        hold = self.holds.get(req.rid)
        if hold is None or hold.renewed_ns is None or hold.is_read:
            return None
        return (
            f"a notification from each decode rank, of which {len(hold.notified)} have come, "
            f"or the end of its lease, last renewed at {hold.renewed_ns / 1e6:.3f} ms"
        )
