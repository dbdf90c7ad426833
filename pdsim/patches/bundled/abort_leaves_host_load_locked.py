"""Only a request that is served gives up the host pages that it was loading."""

from pdsim.patches import PREFILL_QUARANTINE, HostTier, Patch, Req


class AbortLeavesHostLoadLocked(Patch):
    class Tier(HostTier):
        def end_load(self, req: Req) -> None:
            if req.queue != PREFILL_QUARANTINE:
                super().end_load(req)


PATCH = AbortLeavesHostLoadLocked
