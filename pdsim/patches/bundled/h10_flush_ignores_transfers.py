"""H10: a cache flush looks only at the waiting queue and the running batch.

It resets the pool under requests whose KV is being computed, sent or received.
"""

from pdsim.patches import DecodeScheduler, Patch, PrefillScheduler


class FlushIgnoresTransfers(Patch):
    class Prefill(PrefillScheduler):
        def can_flush(self) -> bool:
            return not self.waiting

    class Decode(DecodeScheduler):
        def can_flush(self) -> bool:
            return not (self.waiting or self.running or self.finishing)


PATCH = FlushIgnoresTransfers
