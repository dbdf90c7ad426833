"""H7: prefill lets go of a failed inflight request at once, while its chunks are still queued.

The transfer workers are not told. They send whatever the pages and the slot hold by then, and
report success.
"""

from pdsim.patches import PREFILL_INFLIGHT, Patch, PrefillReq, PrefillScheduler


class PrefillFreesPagesUnderQueuedChunks(Patch):
    class Prefill(PrefillScheduler):
        def cancel_transfer(self, req: PrefillReq) -> None:
            if req.queue != PREFILL_INFLIGHT:
                super().cancel_transfer(req)

        def hold(self, req: PrefillReq) -> None:
            if req.queue == PREFILL_INFLIGHT:
                self.release(req)
            else:
                super().hold(req)


PATCH = PrefillFreesPagesUnderQueuedChunks
