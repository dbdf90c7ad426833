"""A request's samples are copies of it, room included, and the room alone pairs the two sides.

They share one entry in each side's table, which stands for one transfer. When that is concluded,
the other sample waits for a transfer of its own that nobody will make.
"""

from typing import Any

from pdsim.patches import (
    DecodeReq,
    KVReceiver,
    KVSender,
    Patch,
    PrefillReq,
    PrefillScheduler,
    Req,
    Room,
    Router,
    Scheduler,
    sample_of,
)


class ParallelSamplesShareOneRoom(Patch):
    class FanOut(Router):
        def new_room(self, rid: int, prefill: int) -> int:
            if sample_of(rid) == 0:
                self.room = super().new_room(rid, prefill)
            return self.room

    # The rest lets the tables hold a room for several requests, where the reference would raise.

    class EitherSide(Scheduler[Any]):
        def close_transfer(self, req: Req) -> None:
            if all(other is req or other.room != req.room for other in self.requests.values()):
                super().close_transfer(req)

    class Receiver(KVReceiver):
        def open(self, req: DecodeReq) -> None:
            if req.room not in self.transfers:
                super().open(req)

    class Sender(KVSender):
        def mark_for_poll(self, room: Room) -> None:
            for req in self.scheduler.requests.values():
                if req.room == room.number and req.slot is None:
                    self.needs_poll[req.rid] = req

    class Prefill(PrefillScheduler):
        sender: KVSender

        def forget(self, req: PrefillReq) -> None:
            self.sender.needs_poll.pop(req.rid, None)
            super().forget(req)


PATCH = ParallelSamplesShareOneRoom
