"""Prefill checks its transfers, which is a collective, only when nothing fits its pool.

A rank frees a request's pages as soon as its own send is done. For a moment one rank has room and
runs a forward pass, while another has none and waits in the check.
"""

from pdsim.patches import PREFILL_INFLIGHT, Batch, KVPoll, Patch, PrefillReq, PrefillScheduler


class CollectiveGatedOnLocalFreeBlocks(Patch):
    class Prefill(PrefillScheduler):
        async def poll_inflight(self) -> None:
            for req in self.inflight.values():
                if self.sender.poll(req) == KVPoll.SUCCESS:
                    self.release_pages(req)

        async def next_batch(self) -> tuple[Batch | None, list[PrefillReq]]:
            batch, reqs = await super().next_batch()
            if batch is None and self.inflight:
                await super().poll_inflight()
            return batch, reqs

        def retire(self, req: PrefillReq) -> None:
            """Having no pages left on this rank says nothing about the others."""
            if req.queue == PREFILL_INFLIGHT:
                self.hold(req)
            else:
                super().retire(req)


PATCH = CollectiveGatedOnLocalFreeBlocks
