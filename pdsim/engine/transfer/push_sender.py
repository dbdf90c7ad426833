"""Prefill's end of a push transfer: the room table, and the workers that write KV.

`Destinations` and `Cancel` are answered by a `Status`. Success says that the KV has landed; the
metadata may still be on its way. Failure says that no write is outstanding and none will start.
"""

from collections import OrderedDict, deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from pdsim.core.events import Acquired, Released, WriteEnded, WriteStarted
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Address, Cancel, Destinations, KVPoll, Message, Status
from pdsim.core.pages import Pages, cut
from pdsim.core.placement import Placement, travelling
from pdsim.core.ports import KVWrite
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_FORWARD
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.transfer.ends import PrefillEnd

TRANSFER_QUEUES = 4

Write = tuple[Destinations, Awaitable[bool | None]]


class Room:
    def __init__(self, number: int, rid: int, transfer_queue: int, opened_ns: int) -> None:
        self.number = number
        self.rid = rid
        self.transfer_queue = transfer_queue
        self.opened_ns = opened_ns
        self.req: PrefillReq | None = None  # destinations may come first
        self.destinations: dict[int, Destinations] = {}  # by node
        self.cancellers: list[Address] = []  # those that have yet to be answered
        self.is_ready = False
        self.chunks_out = 0  # queued or being written
        self.is_delivered = False
        self.failure: str | None = None


@dataclass(slots=True)
class Chunk:
    room: Room
    first_page: int  # of the prompt
    end_page: int
    pages: Pages
    slot: int | None  # set on the last chunk
    placement: Placement | None = None


class KVSender(PrefillEnd):
    request_tables = ("rooms", "orphans", "needs_poll", "transfer_queues")

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        timeouts = scheduler.deployment.scenario.timeouts
        self.bootstrap_timeout_ns = ns_from_s(timeouts.bootstrap_s)
        self.orphan_timeout_ns = ns_from_s(timeouts.waiting_s)
        self.rooms: dict[int, Room] = {}
        self.orphans: OrderedDict[int, Room] = OrderedDict()  # rooms without a request
        self.needs_poll: dict[int, PrefillReq] = {}  # bootstrapping requests whose room has news
        self.transfer_queues: dict[int, deque[Chunk]] = {}  # those with a worker
        self.__rooms_opened = 0
        self.__last_serials: dict[Address, int] = {}
        self.__late_write_ns = ns_from_s(timeouts.late_write_s)

    # The room table

    def room_for(self, number: int, rid: int) -> Room:
        room = self.rooms.get(number)
        if room is None:
            self.__rooms_opened += 1
            room = Room(
                number, rid, self.__rooms_opened % TRANSFER_QUEUES, self.ports.host.now_ns()
            )
            self.rooms[number] = self.orphans[number] = room
            self.ports.emit(Acquired("rooms", rid))
        return room

    def open(self, req: PrefillReq) -> None:
        room = self.room_for(req.room, req.rid)
        self.orphans.pop(req.room, None)
        room.req, room.opened_ns = req, self.ports.host.now_ns()
        if room.is_ready:
            self.scheduler.reach("destinations_before_request", req.rid)
            self.needs_poll[req.rid] = req

    def close(self, number: int) -> None:
        room = self.rooms.pop(number)
        self.orphans.pop(number, None)
        self.needs_poll.pop(room.rid, None)
        self.ports.emit(Released("rooms", room.rid))

    def on_message(self, message: Message) -> None:
        if isinstance(message, Destinations):
            self.on_destinations(message)
        elif isinstance(message, Cancel):
            self.on_cancel(message)

    def on_destinations(self, destinations: Destinations) -> None:
        # A repeat that came after its room was cancelled would name pages that are free by now.
        if 0 < destinations.serial <= self.__last_serials.get(destinations.sender, 0):
            return
        self.__last_serials[destinations.sender] = destinations.serial
        room = self.room_for(destinations.room, destinations.rid)
        room.destinations[destinations.sender.node] = destinations
        if room.failure:
            self.conclude(room)
        elif len(room.destinations) == destinations.expected:
            room.is_ready = True
            self.mark_for_poll(room)

    def on_cancel(self, cancel: Cancel) -> None:
        """It is always answered, since its destinations or an earlier answer may have been lost."""
        room = self.rooms.get(cancel.room)
        if room is None:
            status = Status(cancel.rid, cancel.room, self.ports.mailbox.address, ok=False)
            self.scheduler.courier.post(cancel.sender, status)
            return
        room.cancellers.append(cancel.sender)
        if room.failure:
            self.conclude(room)
        else:
            self.fail(room, "decode gave up")

    def expire_orphans(self) -> None:
        """A decode rank that died, or whose prefill leg was lost, leaves a room behind."""
        while self.orphans:
            room = next(iter(self.orphans.values()))
            if not self.scheduler.is_due(room.opened_ns + self.orphan_timeout_ns):
                return
            self.scheduler.reach("orphan_room_expired", room.rid)
            self.fail(room, "the request never reached prefill")

    def mark_for_poll(self, room: Room) -> None:
        if room.req and room.req.slot is None:
            self.needs_poll[room.req.rid] = room.req

    def worth_polling(self, bootstrap: dict[int, PrefillReq]) -> list[PrefillReq]:
        reqs = dict(self.needs_poll)
        for req in bootstrap.values():
            if not self.scheduler.is_due(
                self.rooms[req.room].opened_ns + self.bootstrap_timeout_ns
            ):
                break
            reqs[req.rid] = req
        return sorted(reqs.values(), key=lambda req: req.order)

    def on_admitted(self, req: PrefillReq) -> None:
        self.needs_poll.pop(req.rid, None)

    def give_up(self, req: PrefillReq) -> None:
        self.fail(self.rooms[req.room], "prefill gave up")

    def fail(self, room: Room, reason: str) -> None:
        if room.failure is None:
            room.failure = reason
            if room.chunks_out:
                self.scheduler.reach("cancel_during_write", room.rid)
            self.mark_for_poll(room)
            self.conclude(room)

    def conclude(self, room: Room) -> None:
        """Answer for a failed room, once nothing is being written."""
        if room.chunks_out:
            return
        if not room.is_delivered:
            self.send_status(room, ok=False)
        status = Status(room.rid, room.number, self.ports.mailbox.address, ok=False)
        for canceller in room.cancellers:
            if room.is_delivered or canceller.node not in room.destinations:
                self.scheduler.courier.post(canceller, status)
        room.destinations, room.cancellers = {}, []
        if room.req is None:
            self.close(room.number)

    def send_status(self, room: Room, ok: bool) -> None:
        status = Status(room.rid, room.number, self.ports.mailbox.address, ok)
        for destinations in room.destinations.values():
            self.scheduler.courier.post(destinations.sender, status)

    def poll(self, req: PrefillReq) -> int:
        room = self.rooms[req.room]
        if room.failure:
            return KVPoll.FAILED
        if room.is_ready:
            return KVPoll.SUCCESS if room.is_delivered else KVPoll.WAITING_FOR_INPUT
        if self.scheduler.times_out(
            req.rid, "bootstrap", room.opened_ns, self.bootstrap_timeout_ns
        ):
            self.fail(room, "timed out waiting for decode to allocate")
            return KVPoll.FAILED
        return KVPoll.BOOTSTRAPPING

    def failure_of(self, req: PrefillReq) -> str | None:
        return self.rooms[req.room].failure

    def is_settled(self, req: PrefillReq) -> bool:
        return not self.rooms[req.room].chunks_out

    def needs(self, req: PrefillReq) -> str | None:
        room = self.rooms.get(req.room)
        if room is None:
            return "its room, which is gone"
        if req.queue == PREFILL_BOOTSTRAP and not room.is_ready:
            return f"destinations from decode; {len(room.destinations)} have come"
        if req.queue != PREFILL_FORWARD and room.chunks_out:
            return f"{room.chunks_out} chunks to be written"
        return None

    # Writing

    def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
        """Queue the pages up to `end_page`. One room's chunks go out in order."""
        room, first_page = self.rooms[req.room], req.sent_pages
        if room.failure or (end_page == first_page and not is_last):
            return
        req.sent_pages = end_page
        pages = cut(req.pages, first_page, end_page)
        room.chunks_out += 1
        if room.transfer_queue not in self.transfer_queues:
            self.transfer_queues[room.transfer_queue] = deque()
            self.ports.host.spawn("transfer worker", self.work(room.transfer_queue))
        slot, placement = req.slot if is_last else None, self.scheduler.kv.placement(req)
        self.transfer_queues[room.transfer_queue].append(
            Chunk(room, first_page, end_page, pages, slot, placement)
        )

    async def work(self, transfer_queue: int) -> None:
        chunks = self.transfer_queues[transfer_queue]
        while chunks:
            chunk = chunks.popleft()
            room = chunk.room
            if not room.failure:
                await self.write_chunk(chunk)
            room.chunks_out -= 1
            if room.failure:
                self.conclude(room)
            if room.failure or room.is_delivered:
                self.scheduler.wake()
        del self.transfer_queues[transfer_queue]

    async def write_chunk(self, chunk: Chunk) -> None:
        room, is_last = chunk.room, chunk.slot is not None
        metadata = self.start_metadata(room, chunk.slot) if chunk.slot is not None else []
        landed = await self.await_writes(room, "kv", self.start_kv(chunk))
        if is_last and landed:
            self.send_status(room, ok=True)
        landed &= await self.await_writes(room, "metadata", metadata)
        room.is_delivered = is_last and landed

    def start_kv(self, chunk: Chunk) -> list[Write]:
        writes = []
        for to in chunk.room.destinations.values():
            source, target = chunk.pages, cut(to.pages, chunk.first_page, chunk.end_page)
            if to.placement:
                is_last = chunk.slot is not None
                source, target = travelling(
                    source, chunk.placement, target, to.placement, chunk.first_page, is_last
                )
            if to.heads and source:
                self.ports.emit(WriteStarted(to.rid, to.sender.node, "kv", target))
                write = KVWrite(to.rid, source, target, to.heads)
                writes.append((to, self.ports.transport.write_kv(to.sender, write)))
        return writes

    def start_metadata(self, room: Room, slot: int) -> list[Write]:
        writes = []
        for to in room.destinations.values():
            if to.slot is not None:
                self.ports.emit(WriteStarted(to.rid, to.sender.node, "metadata", ((to.slot, 1),)))
                write = self.ports.transport.write_metadata(to.sender, to.rid, slot, to.slot)
                writes.append((to, write))
        return writes

    async def await_writes(self, room: Room, part: str, writes: list[Write]) -> bool:
        landed = True
        for to, write in writes:
            ok = await write
            self.ports.emit(WriteEnded(to.rid, to.sender.node, part, ok))
            if ok is None:
                room.chunks_out += 1
                self.ports.host.spawn("late write", self.outwait_write(room))
            if not ok:
                landed = False
                self.on_write_failed(room, to)
        return landed

    async def outwait_write(self, room: Room) -> None:
        """A write that timed out cannot be called back, so both sides keep its pages meanwhile."""
        self.scheduler.reach("write_timed_out", room.rid)
        await self.ports.host.sleep(self.__late_write_ns)
        room.chunks_out -= 1
        if self.rooms.get(room.number) is room:
            self.conclude(room)
        self.scheduler.wake()

    def on_write_failed(self, room: Room, to: Destinations) -> None:
        self.scheduler.reach("write_failed", room.rid)
        self.fail(room, "a write to decode failed")
