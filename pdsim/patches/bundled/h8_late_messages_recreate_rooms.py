"""H8: any message creates the room that it names, and only a request's end removes one.

Destinations or a failure that come after their request has gone leave an entry for good.
"""

from pdsim.patches import Acquired, KVReceiver, KVSender, Status
from pdsim.patches.bundled.failures_stay_local import FailuresStayLocal


class LateMessagesRecreateRooms(FailuresStayLocal):
    class DecodeTable(KVReceiver):
        def setup(self) -> None:
            super().setup()
            self.failed_rooms: set[int] = set()  # those without a request

        def on_status(self, status: Status) -> None:
            if status.room in self.transfers:
                super().on_status(status)
            elif not status.ok and status.room not in self.failed_rooms:
                self.failed_rooms.add(status.room)
                self.ports.emit(Acquired("rooms", status.rid))

    class PrefillTable(KVSender):
        def expire_orphans(self) -> None:
            """Destinations wait for their request without a limit."""


PATCH = LateMessagesRecreateRooms
