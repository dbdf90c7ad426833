"""The ranks vote on the KV alone, and each then looks for the metadata by itself.

The metadata is a write of its own. A rank that has it moves on while another keeps the request.
"""

from pdsim.patches import DecodeReq, DecodeScheduler, KVReceiver, Patch, Transfer


class MetadataReadyCheckedAfterConsensus(Patch):
    class Receiver(KVReceiver):
        def is_complete(self, transfer: Transfer) -> bool:
            return not transfer.unanswered

    class Decode(DecodeScheduler):
        def commit(self, req: DecodeReq) -> None:
            if self.receiver.metadata(req) is not None:
                super().commit(req)


PATCH = MetadataReadyCheckedAfterConsensus
