"""H1: decode frees a failed transfer's pages at once, though a write cannot be called back."""

from pdsim.patches import DecodeReq, DecodeScheduler, Patch


class DecodeFreesPagesUnderInflightWrite(Patch):
    class Decode(DecodeScheduler):
        def hold(self, req: DecodeReq) -> None:
            self.release(req)


PATCH = DecodeFreesPagesUnderInflightWrite
