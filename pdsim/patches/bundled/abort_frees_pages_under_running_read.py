"""An aborted request's pages are freed at once, so its read lands on their next owner's KV."""

from pdsim.patches import DecodeReq, KVReader, Patch


class AbortFreesPagesUnderRunningRead(Patch):
    class Reader(KVReader):
        def is_settled(self, req: DecodeReq) -> bool:
            read = self.transfers[req.room]
            return read.failure == "decode gave up" or super().is_settled(req)


PATCH = AbortFreesPagesUnderRunningRead
