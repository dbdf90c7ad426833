"""One pool for the prefix cache, for prompts and for the growth of running requests."""

from collections.abc import Collection
from itertools import chain
from typing import Any

from pdsim.core.batch import Row
from pdsim.core.pages import pages_for
from pdsim.core.queues import PREFILL_FORWARD
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.memory import DecodeMemory
from pdsim.engine.req import DecodeReq, PrefillReq
from pdsim.engine.scheduler import Scheduler

# SGLang's new_token_ratio: the share of its max_new_tokens that a request is expected to use.
_FIRST_RATIO = 0.7
_LEAST_RATIO = _FIRST_RATIO * 0.14
_RATIO_DECAY = (_FIRST_RATIO - _LEAST_RATIO) / 600  # for each decode step
_TOKENS_AFTER_RETRACTION = 20


class ColocatedReq(PrefillReq, DecodeReq):
    pass


class ColocatedMemory(DecodeMemory):
    """Unlocked cache pages count as free. Taking pages ahead of need evicts them a little early."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.batcher = ColocatedBatcher(scheduler, self)
        self.cache = self.batcher.cache
        self.forward: dict[int, DecodeReq] = scheduler.queues[PREFILL_FORWARD]
        self._ratio, self._steps_since = _FIRST_RATIO, 0

    # What admitted requests are expected to need

    def expected_tokens(self) -> float:
        ratio = max(_LEAST_RATIO, self._ratio - self._steps_since * _RATIO_DECAY)
        reqs = chain(self.running.values(), self.forward.values())
        return ratio * sum([self.tokens_to_come(req) for req in reqs])

    def tokens_to_come(self, req: DecodeReq) -> int:
        return max(0, min(req.max_new_tokens - max(0, req.output_tokens), self.clip_tokens))

    def count_steps(self, steps: int) -> None:
        self._steps_since += steps

    def expect_afresh(self) -> None:
        self._ratio, self._steps_since = _FIRST_RATIO, 0

    def expect_as_of(self, survivors: Collection[DecodeReq]) -> None:
        """After a retraction: a little more than they have used so far."""
        used = sum([req.output_tokens + _TOKENS_AFTER_RETRACTION for req in survivors])
        allowed = sum([req.max_new_tokens for req in survivors])
        self._ratio, self._steps_since = min(1, used / allowed) if allowed else 1, 0

    # Pages

    def free_tokens(self) -> int:
        return super().free_tokens() + self.cache.evictable_pages * self.page_size

    def has_row(self) -> bool:
        # Decode counts those that were resumed, and the batcher the rest.
        return self.rows_in_use + self.batcher.rows_in_use < self.scheduler.capacity.max_running

    def allocate(self, req: DecodeReq, tokens: int) -> None:
        self.evict_for(pages_for(tokens, self.page_size))
        super().allocate(req, tokens)

    def step_fits(self) -> bool:
        self.evict_for(sum([self.lookahead_pages(req) for req in self.full_requests()]))
        return super().step_fits()

    def evict_for(self, pages: int) -> None:
        if pages > self.pool.free and self.cache.evictable_pages:
            self.scheduler.reach("cache_evicted")
            self.cache.evict(pages - self.pool.free)

    def release(self, req: DecodeReq) -> None:
        assert isinstance(req, ColocatedReq)
        self.batcher.is_full = False
        self.batcher.release(req)
        super().release(req)
        req.capacity_tokens = 0


class ColocatedBatcher(PrefillBatcher):
    def __init__(self, scheduler: Scheduler[Any], memory: ColocatedMemory) -> None:
        super().__init__(scheduler)
        self.memory = memory
        self.is_full = False  # as in SGLang, a refusal stands until some request leaves
        self._promised_tokens = 0  # to the requests that this batch has admitted

    def form(self) -> tuple[list[Row], list[PrefillReq]]:
        self._promised_tokens = 0
        return super().form()

    def has_row(self, batch_size: int) -> bool:
        self.is_full = self.is_full or not self.memory.has_row()
        return not self.is_full

    def fits(self, req: PrefillReq, uncached_tokens: int) -> bool:
        """With room for its whole output, and for a share of everyone else's."""
        output_tokens = min(req.max_new_tokens, self.memory.clip_tokens)
        need = max(self.tokens_needed(uncached_tokens), uncached_tokens + output_tokens)
        if need > self.available_tokens():
            self.scheduler.reach("prefill_pool_full", req.rid)
            self.is_full = True
            return False
        self._promised_tokens += output_tokens
        return True

    def available_tokens(self) -> int:
        memory = self.memory
        return memory.free_tokens() - int(memory.expected_tokens()) - self._promised_tokens

    def extend(self, req: PrefillReq, budget_tokens: int) -> Row:
        wanted = pages_for(min(req.input_tokens - req.kv_tokens, budget_tokens), self.page_size)
        if wanted > self.pool.free + self.cache.evictable_pages:
            self.memory.take_back_spare()
        return super().extend(req, budget_tokens)
