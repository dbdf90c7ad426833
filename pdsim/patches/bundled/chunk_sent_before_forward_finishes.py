"""On launching a chunk, prefill sends all the pages before it, as it would a cached prefix.

Under overlap the previous chunk has only been launched, and the transfer does not wait for it.
"""

from pdsim.patches import Batch, Patch, PrefillReq, PrefillScheduler


class ChunkSentBeforeForwardFinishes(Patch):
    class Prefill(PrefillScheduler):
        def launch(self, batch: Batch, reqs: list[PrefillReq]) -> None:
            super().launch(batch, reqs)
            for req, row in zip(reqs, batch.rows, strict=True):
                self.sender.send(req, row.start // self.page_size, is_last=False)


PATCH = ChunkSentBeforeForwardFinishes
