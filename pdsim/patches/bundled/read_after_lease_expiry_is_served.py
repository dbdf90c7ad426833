"""Prefill frees pages after a fixed time, and decode can neither put that off nor tell."""

from pdsim.patches import DecodeReq, Hold, KVHolder, KVReader, Metadata, Patch


class ReadAfterLeaseExpiryIsServed(Patch):
    class Holder(KVHolder):
        def wipe(self, hold: Hold) -> None:
            pass

    class Reader(KVReader):
        def renew(self) -> None:
            pass

        def metadata(self, req: DecodeReq) -> Metadata | None:
            return None if req.slot is None else self.ports.transport.load_metadata(req.slot)


PATCH = ReadAfterLeaseExpiryIsServed
