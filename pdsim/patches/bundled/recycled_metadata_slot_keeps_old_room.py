"""A slot that names any room is taken to have its metadata, but a freed slot is not zeroed.

If the status comes before the metadata, decode reads the slot's last room and refuses the request.
"""

from pdsim.patches import (
    Address,
    DecodeReq,
    DecodeScheduler,
    Destinations,
    KVReceiver,
    Patch,
    Transfer,
)


class RecycledMetadataSlotKeepsOldRoom(Patch):
    class Receiver(KVReceiver):
        def destinations_for(self, req: DecodeReq) -> list[tuple[Address, Destinations]]:
            assert req.slot is not None
            stale = self.ports.transport.load_metadata(req.slot)
            messages = super().destinations_for(req)
            self.ports.transport.store_metadata(req.slot, stale)  # undo the reference's zeroing
            return messages

        def is_complete(self, transfer: Transfer) -> bool:
            slot = transfer.req.slot
            assert slot is not None
            return not transfer.unanswered and bool(self.ports.transport.load_metadata(slot))

    class Decode(DecodeScheduler):
        def commit(self, req: DecodeReq) -> None:
            if self.receiver.metadata(req) is None:
                self.fail(req, "failed", "metadata corruption: the slot names another room")
            else:
                super().commit(req)


PATCH = RecycledMetadataSlotKeepsOldRoom
