"""Neither side tells the other of an abort or a timeout; only a failed write is reported.

With no last word to wait for, decode cannot hold its pages back, so this includes H1.
"""

from pdsim.patches import DecodeReq, Destinations, KVReceiver, KVSender, Room, Status
from pdsim.patches.bundled.decode_frees_pages_under_inflight_write import (
    DecodeFreesPagesUnderInflightWrite,
)


class FailuresStayLocal(DecodeFreesPagesUnderInflightWrite):
    class Receiver(KVReceiver):
        def cancel(self, req: DecodeReq) -> None:
            """Prefill goes on to compute and write."""

    class Sender(KVSender):
        def conclude(self, room: Room) -> None:
            """Decode is left to time out."""
            if room.req is None:
                self.close(room.number)

        def on_write_failed(self, room: Room, to: Destinations) -> None:
            super().on_write_failed(room, to)
            status = Status(room.rid, room.number, self.ports.mailbox.address, ok=False)
            self.scheduler.courier.post(to.sender, status)


PATCH = FailuresStayLocal
