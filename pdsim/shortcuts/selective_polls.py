"""Under overload, thousands of transfers are open and few have news. Only those few are polled.

Ranks must vote on the same requests, and each has its own news. So only a rank that votes alone
leaves polls out, as the one that stands for its TP group does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from pdsim.core.messages import KVPoll, Notification, Status
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.parts import Part
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.req import DecodeReq, PrefillReq, Req
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.transfer.pull_holder import Hold, KVHolder
from pdsim.engine.transfer.push_receiver import KVReceiver, Transfer

R = TypeVar("R", bound=Req)

_FIRST_EPOCH = 0


class News(set[int]):
    """The rooms whose poll may no longer say TRANSFERRING."""

    def __init__(self, scheduler: Scheduler[Any], first_deadline_ns: Callable[[], int]) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._first_deadline_ns = first_deadline_ns
        # A timer only ever starts now, so none runs out before the first that was last seen.
        self._no_timeout_before_ns = 0

    def among(self, queue: dict[int, R]) -> list[R]:
        if self._scheduler.is_due(self._no_timeout_before_ns):
            self._no_timeout_before_ns = self._first_deadline_ns()
            return list(queue.values())
        return [req for req in queue.values() if req.room in self] if self else []


class ReceiverWithNews(KVReceiver):
    """A room stays in the news until it closes, because its metadata lands without a message."""

    request_tables = (*KVReceiver.request_tables, "news")

    def __init__(self, scheduler: DecodeScheduler) -> None:
        super().__init__(scheduler)
        self.news = News(scheduler, self.__first_deadline_ns)
        self.__queue = scheduler.transfer

    def __first_deadline_ns(self) -> int:
        started = (self.transfers[req.room].timer_started_ns for req in self.__queue.values())
        return min(started) + self.waiting_timeout_ns

    def on_status(self, status: Status) -> None:
        super().on_status(status)
        if status.room in self.transfers:
            self.news.add(status.room)

    def fail(self, transfer: Transfer, reason: str) -> None:
        super().fail(transfer, reason)
        if transfer.req.room in self.transfers:
            self.news.add(transfer.req.room)

    def close(self, req: DecodeReq) -> None:
        super().close(req)
        self.news.discard(req.room)

    def on_probe(self, replica: int, answer: int, watched: list[Transfer]) -> None:
        """A healthy prefill matters only to cancelled transfers, which `fail` put in the news."""
        if answer == _FIRST_EPOCH:
            watched = [each for each in watched if each.is_cancelled] if self.news else []
        super().on_probe(replica, answer, watched)


class HolderWithNews(KVHolder):
    request_tables = (*KVHolder.request_tables, "news")

    def __init__(self, scheduler: PrefillScheduler) -> None:
        super().__init__(scheduler)
        self.news = News(scheduler, self.__first_deadline_ns)

    def __first_deadline_ns(self) -> int:
        renewed = (hold.renewed_ns for hold in self.holds.values() if hold.renewed_ns is not None)
        return min(renewed, default=self.scheduler.now_ns) + self.lease_ns

    def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
        super().send(req, end_page, is_last)
        if is_last:
            self.news.add(req.room)

    def grant(self, hold: Hold) -> None:
        super().grant(hold)
        self.news.discard(hold.req.room)

    def on_notification(self, notification: Notification) -> None:
        super().on_notification(notification)
        if hold := self.holds.get(notification.rid):
            self.news.add(hold.req.room)

    def close(self, number: int) -> None:
        super().close(number)
        self.news.discard(number)


class SelectiveDecode(DecodeScheduler):
    async def poll_transfer(self) -> None:
        receiver = self.receiver
        if not isinstance(receiver, ReceiverWithNews) or self.ports.attn_tp.size > 1:
            await super().poll_transfer()
            return
        reqs = receiver.news.among(self.transfer)
        for req, poll in zip(reqs, list(map(receiver.poll, reqs)), strict=True):
            if poll == KVPoll.SUCCESS:
                self.commit(req)
            elif poll == KVPoll.FAILED:
                self.fail_transfer(req)


class SelectivePrefill(PrefillScheduler):
    async def poll_inflight(self) -> None:
        holder, ports = self.sender, self.ports
        if not isinstance(holder, HolderWithNews) or ports.attn_tp.size * ports.pp.size > 1:
            await super().poll_inflight()
            return
        reqs = holder.news.among(self.inflight)
        self.apply_inflight(reqs, [holder.poll(req) for req in reqs])


PARTS: list[type[Part]] = [ReceiverWithNews, HolderWithNews, SelectiveDecode, SelectivePrefill]
