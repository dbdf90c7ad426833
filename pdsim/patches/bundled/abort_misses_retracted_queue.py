"""An abort searches decode's queues one by one, and the retracted list is not among them.

The request keeps its host copy, and later comes back to run for a client that has gone.
"""

from pdsim.patches import DecodeReq, DecodeScheduler, Patch


class AbortMissesRetractedQueue(Patch):
    class Decode(DecodeScheduler):
        def abort(self, req: DecodeReq) -> None:
            searched = (self.prealloc, self.transfer, self.waiting, self.running)
            if any(req.rid in queue for queue in searched):
                super().abort(req)


PATCH = AbortMissesRetractedQueue
