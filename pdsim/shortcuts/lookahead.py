"""A running request takes pages ahead of need, so that a step rarely allocates.

Those spare pages count as free, and are taken back before anything is evicted or refused. So every
decision is the one that allocating page by page would give.
"""

from itertools import chain
from typing import Any

from pdsim.core.pages import pages_for
from pdsim.core.queues import DECODE_FINISHING, DECODE_RUNNING
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.req import DecodeReq

_LOOKAHEAD_TOKENS = 1024

PIECES = frozenset(
    [
        "make_page_pool",
        "available_pages",
        "make_free",
        "take_pages",
        "trim_pages",
        "allocate",
        "full_requests",
        "step_fits",
        "grow",
        "give_back",
        "pages_lacking",
    ]
)


class SparePages(KVMemory):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self.__running: dict[int, DecodeReq] = scheduler.queues.get(DECODE_RUNNING, {})
        self.__finishing: dict[int, DecodeReq] = scheduler.queues.get(DECODE_FINISHING, {})

    def available_pages(self) -> int:
        available, size = self.pages.free + self.cache.evictable_pages, self.page_size
        for req in chain(self.__running.values(), self.__finishing.values()):
            available += (req.capacity_tokens - req.kv_tokens) // size
        return available

    def unused_pages(self) -> int:
        """Free or spare."""
        return self.available_pages() - self.cache.evictable_pages

    def make_free(self, count: int) -> None:
        if count > self.pages.free:
            self.take_back_spare()
            super().make_free(count)

    def take_back_spare(self) -> None:
        for req in chain(self.__running.values(), self.__finishing.values()):
            used = pages_for(req.kv_tokens, self.page_size)
            if req.capacity_tokens > used * self.page_size:
                self.trim_pages(req, used)


class Lookahead(DecodeMemory):
    kv: SparePages

    def step_fits(self) -> bool:
        kv = self.kv
        if self.pages_lacking(self.full_requests()) <= kv.pages.free:
            return True
        kv.take_back_spare()
        return super().step_fits()

    def grow(self) -> None:
        kv, full = self.kv, self.full_requests()
        if self.pages_lacking(full) > kv.pages.free:
            kv.take_back_spare()
            full = self.full_requests()
            kv.make_free(self.pages_lacking(full))
        for_drafts = self.pages_lacking(full) - len(full)
        share = max(1, (kv.pages.free - for_drafts) // len(self.running))
        for req in full:
            count = min(self.pages_ahead(req), share)
            if self.scheduler.deployment.step_tokens > 1:
                count = max(1, count) - 1 + self.pages_lacking((req,))
            kv.take_pages(req, count)

    def pages_ahead(self, req: DecodeReq) -> int:
        # One more than the last step needs, for the step that overlap runs past the end.
        tokens = min(req.final_kv_tokens + 1 - req.kv_tokens, _LOOKAHEAD_TOKENS)
        return pages_for(tokens, self.page_size)

    def give_back(self, req: DecodeReq) -> None:
        """They are spare pages like any other."""
