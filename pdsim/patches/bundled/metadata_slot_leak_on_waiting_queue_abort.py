"""H5: prefill's waiting queue is aborted by code for which a queued request holds nothing.

A request has had a metadata slot ever since it left bootstrap.
"""

from pdsim.patches import PREFILL_WAITING, Patch, PrefillReq, PrefillScheduler


class MetadataSlotLeakOnWaitingQueueAbort(Patch):
    class Prefill(PrefillScheduler):
        def abort(self, req: PrefillReq) -> None:
            if req.queue == PREFILL_WAITING:
                self.answer(req, "aborted", "aborted")
                self.cancel_transfer(req)
                self.forget(req)
            else:
                super().abort(req)


PATCH = MetadataSlotLeakOnWaitingQueueAbort
