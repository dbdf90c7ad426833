"""A retraction saves the KV and the sliding window, and not the recurrent state."""

from pdsim.patches import HybridMemory, Pages, Patch, Req


class StateLostOnRetraction(Patch):
    class Memory(HybridMemory):
        def saved_pages(self, req: Req) -> Pages:
            return self.holdings[req.rid].window


PATCH = StateLostOnRetraction
