"""A prefix cache on decode, so that only the pages which it lacks travel."""

from msgspec.structs import replace

from pdsim.core.events import Counted
from pdsim.core.pages import pages_for
from pdsim.core.placement import Placement
from pdsim.core.queues import DECODE_PREALLOC
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.req import DecodeReq, Req


class CachingDecode(DecodeScheduler):
    def commit(self, req: DecodeReq) -> None:
        """Only now has its KV landed on every rank."""
        self.kv.cache_prefix(req, req.input_tokens)
        super().commit(req)


class CachedPrompts(DecodeMemory):
    def allocate(self, req: DecodeReq, tokens: int) -> None:
        """A request is charged as if nothing were cached. One that is resumed shares no page."""
        if req.queue != DECODE_PREALLOC:
            super().allocate(req, tokens)
            return
        scheduler = self.scheduler
        req.cached_tokens = self.kv.lock_prefix(req, tokens)
        self.kv.take_row(req)
        self.kv.take_pages(req, pages_for(tokens - req.cached_tokens, self.page_size))
        if req.cached_tokens:
            is_whole = req.cached_tokens == tokens
            scheduler.reach("decode_cache_full_hit" if is_whole else "decode_cache_hit", req.rid)
            if scheduler.is_leader:
                scheduler.emit(Counted("decode_cached_tokens", req.cached_tokens))


class HeldPages(KVMemory):
    def placement(self, req: Req) -> Placement | None:
        placement = super().placement(req)
        if self.scheduler.place.role == "prefill":
            return placement
        return replace(placement or Placement(), held_pages=req.cached_tokens // self.page_size)


MIXINS = (CachingDecode, CachedPrompts, HeldPages)
