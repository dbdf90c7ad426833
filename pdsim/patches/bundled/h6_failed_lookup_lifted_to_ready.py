"""H6: a room's states are merged by maximum, and Failed is the lowest.

A failed route lookup marks the room Failed. The receiver's last step then marks it ready, which
wins, so decode admits a request that it has nowhere to send.
"""

from pdsim.patches import DecodeReq, KVPoll, KVReceiver, Transfer
from pdsim.patches.bundled.h11_lookup_blocks_scheduler import LookupBlocksScheduler


class FailedLookupLiftedToReady(LookupBlocksScheduler):
    class Handshake(KVReceiver):
        def setup(self) -> None:
            super().setup()
            self.merged: dict[int, int] = {}  # by room, until its destinations are sent

        def update(self, room: int, state: int) -> None:
            is_failure = state == KVPoll.FAILED
            self.merged[room] = state if is_failure else max(state, self.merged.get(room, state))

        def on_looked_up(self, transfer: Transfer) -> None:
            if not self.route(transfer):
                self.update(transfer.req.room, KVPoll.FAILED)
            self.update(transfer.req.room, KVPoll.WAITING_FOR_INPUT)

        def poll(self, req: DecodeReq) -> int:
            transfer = self.transfers[req.room]
            if req.room in self.merged and not (transfer.is_sent or transfer.failure):
                return self.merged[req.room]
            return super().poll(req)

        def close(self, req: DecodeReq) -> None:
            self.merged.pop(req.room, None)
            super().close(req)


PATCH = FailedLookupLiftedToReady
