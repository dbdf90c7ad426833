"""SGLang's prefill loop, and how it forms a batch."""

from pdsim.core.batch import Row
from pdsim.core.pages import pages_for
from pdsim.core.queues import PREFILL_FORWARD
from pdsim.patches import Patch, PrefillBatcher, PrefillReq, PrefillScheduler
from pdsim.patches.sglang.pool import prepare


class PrefillLoop(Patch):
    class Prefill(PrefillScheduler):
        async def poll_queues(self) -> None:
            if self.ports.pp.size > 1:
                await super().poll_queues()
                return
            self.sender.expire_orphans()
            if self.bootstrap:
                await self.poll_bootstrap()
            if self.quarantine:
                await self.poll_quarantine()

        async def rest(self, launched: bool) -> None:
            """Inflight is polled last. Pipeline stages vote on it in their ring."""
            if self.inflight and self.ports.pp.size == 1:
                await self.poll_inflight()
            await super().rest(launched)

    class Batcher(PrefillBatcher):
        spare_pages = 0  # that the budget keeps back for each request
        _promised_tokens = 0  # to the batch that is being formed

        def form(self) -> tuple[list[Row], list[PrefillReq]]:
            """It admits against a budget, and only then evicts and allocates for all at once."""
            spent = 0
            counts: dict[PrefillReq, int] = {}
            if req := self.chunked:
                super().cache_computed(req, req.kv_tokens)  # even if that chunk is in flight
                spent = self._promise(req, self.chunk_tokens, counts)
            resumed = len(counts)
            for req in self.order_waiting():
                if spent >= self.chunk_tokens or not self.offer(req, len(counts), spent):
                    break
                spent += self._promise(req, self.chunk_tokens - spent, counts)
            wanted, self._promised_tokens = spent // self.page_size, 0
            if wanted > self.kv.pages.free:
                self.scheduler.reach("cache_evicted")
                self.kv.cache.evict(self.pages_to_evict(wanted))
            prepare(self.kv.pages, wanted)
            rows = [self._allocate(req, count) for req, count in counts.items()]
            for req in list(counts)[resumed:]:
                self.scheduler.move(req, PREFILL_FORWARD)
            return rows, list(counts)

        def cache_computed(self, req: PrefillReq, tokens: int) -> None:
            if req is not self.chunked:  # whose chunks are cached as the next is formed
                super().cache_computed(req, tokens)

        def available_tokens(self) -> int:
            return super().available_tokens() - self._promised_tokens

        def tokens_needed(self, uncached_tokens: int) -> int:
            return super().tokens_needed(uncached_tokens) + self.spare_pages * self.page_size

        def pages_to_evict(self, wanted: int) -> int:
            return wanted

        def _promise(self, req: PrefillReq, budget: int, counts: dict[PrefillReq, int]) -> int:
            count = counts[req] = min(req.input_tokens - req.kv_tokens, budget)
            is_whole = req.kv_tokens + count == req.input_tokens
            self.chunked = None if is_whole else req
            self._promised_tokens += self.round_up(count) + is_whole  # and the token it generates
            self._promised_tokens += self.spare_pages * self.page_size
            return self.round_up(count)

        def _allocate(self, req: PrefillReq, count: int) -> Row:
            self.kv.take_pages(req, pages_for(count, self.page_size))
            req.kv_tokens += count
            return Row(req.rid, req.request, req.pages, req.kv_tokens - count, count)
