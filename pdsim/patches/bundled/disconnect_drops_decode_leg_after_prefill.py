"""A client that leaves during prefill cancels the decode dispatch, so nobody collects the KV.

The router runs prefill first, and prefill pins its pages under a lease until decode asks for them.
"""

from pdsim.patches import (
    PREFILL_INFLIGHT,
    Abort,
    Destinations,
    KVPoll,
    KVSender,
    LegEnded,
    Patch,
    PrefillReq,
    Role,
    Router,
    pages_for,
)


class DisconnectDropsDecodeLegAfterPrefill(Patch):
    class Gateway(Router):
        def leg_order(self) -> tuple[tuple[Role, ...], ...]:
            return ("prefill",), ("decode",)

        def abort(self, request_id: int) -> None:
            for rid in self.samples.get(request_id, ()):
                if not self.close_leg(rid, "prefill"):  # the bug: an open one is left to run
                    self.unpin(rid)
            super().abort(request_id)

        def on_leg_ended(self, ended: LegEnded) -> None:
            if ended.outcome != "completed":
                self.unpin(ended.rid)
            super().on_leg_ended(ended)

        def unpin(self, rid: int) -> None:
            for ranks in self.ranks["prefill"].values():
                self.courier.post(ranks[0], Abort(rid))

    class Sender(KVSender):
        def setup(self) -> None:
            super().setup()
            self.pinned_ns: dict[int, int] = {}  # by room

        def open(self, req: PrefillReq) -> None:
            super().open(req)
            self.needs_poll[req.rid] = req

        def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
            if is_last:
                self.pinned_ns[req.room] = self.ports.host.now_ns()
                self.scheduler.answer(req, "completed")

        def on_destinations(self, destinations: Destinations) -> None:
            super().on_destinations(destinations)
            room = self.rooms.get(destinations.room)
            if room and not room.req:
                self.fail(room, "the pages are gone")
            elif room and room.req and room.is_ready:
                super().send(
                    room.req, pages_for(room.req.input_tokens, self.scheduler.page_size), True
                )

        def poll(self, req: PrefillReq) -> int:
            room = self.rooms[req.room]
            if req.queue == PREFILL_INFLIGHT and not (room.failure or room.is_ready):
                since_ns = self.pinned_ns[req.room]
                if self.scheduler.times_out(req.rid, "lease", since_ns, self.orphan_timeout_ns):
                    self.fail(room, "the lease ran out")
            return super().poll(req) if room.failure or room.is_ready else KVPoll.WAITING_FOR_INPUT


PATCH = DisconnectDropsDecodeLegAfterPrefill
