"""Decode frees an ended request's pages while its next step is still on the stream.

The stream would order that step before any later one, but not before a write from the network.
The step then overwrites KV that the pages' next owner has just received.
"""

from pdsim.patches import DECODE_TRANSFER, DecodeReq, DecodeScheduler, Patch


class OverlappedStepWritesIntoReassignedBlock(Patch):
    class Decode(DecodeScheduler):
        def retire(self, req: DecodeReq) -> None:
            if req.queue == DECODE_TRANSFER:
                self.hold(req)
            else:
                self.release(req)


PATCH = OverlappedStepWritesIntoReassignedBlock
