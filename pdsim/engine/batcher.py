"""Forming a prefill batch, within the pool and the token budgets."""

from collections.abc import Iterable
from typing import Any

from pdsim.core.batch import Row
from pdsim.core.pages import pages_for, round_up
from pdsim.core.queues import PREFILL_FORWARD, PREFILL_WAITING
from pdsim.engine.parts import Part
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import Scheduler


class PrefillBatcher(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.keys = scheduler.deployment.scenario.prefill
        self.page_size = scheduler.page_size
        self.kv = scheduler.kv
        self.chunked: PrefillReq | None = None
        self.resumed: PrefillReq | None = None  # in the newest batch, even with its last chunk
        # SGLang wants room to spare beyond the one token that prefill generates, and vLLM does not.
        self.__extra_tokens = 1 if scheduler.deployment.scenario.transfer.pulls else 2
        chunk = self.keys.chunked_prefill_size
        # As in SGLang, the attention groups share the chunk, since their experts see it all.
        chunk_pages = max(1, chunk // scheduler.place.layout.dp_size // self.page_size)
        self.chunk_tokens = scheduler.pool_tokens if chunk < 0 else chunk_pages * self.page_size

    def form(self) -> tuple[list[Row], list[PrefillReq]]:
        rows: list[Row] = []
        reqs: list[PrefillReq] = []
        spent, budget = 0, self.budget_tokens()
        self.resumed = self.chunked
        if self.resumed:
            reqs.append(self.resumed)
            rows.append(self.extend(self.resumed, budget))
            spent = self.round_up(rows[0].count)
        first_new = len(reqs)
        for req in self.order_waiting():
            if spent >= budget or not self.offer(req, len(reqs), spent):
                break
            reqs.append(req)
            rows.append(self.extend(req, budget - spent))
            spent += self.round_up(rows[-1].count)
        for req in reqs[first_new:]:
            self.scheduler.move(req, PREFILL_FORWARD)
        return rows, reqs

    def budget_tokens(self) -> int:
        return self.chunk_tokens

    def offer(self, req: PrefillReq, batch_size: int, spent_tokens: int) -> bool:
        """Whether it was admitted. A patch may refuse for reasons that only it knows."""
        req.refusal = None
        if not self.has_row(batch_size):
            self.scheduler.refuse(req, "a row; {} are in use", self.kv.rows_in_use)
        elif self.admit(req, spent_tokens):
            return True
        elif not req.refusal:
            self.scheduler.refuse(req, "to be accepted by `admit`, which refused it")
        return False

    def order_waiting(self) -> Iterable[PrefillReq]:
        return self.scheduler.queues[PREFILL_WAITING].values()

    def has_row(self, batch_size: int) -> bool:
        capacity = self.scheduler.capacity
        return self.kv.rows_in_use < capacity.rows and batch_size < capacity.max_running

    def admit(self, req: PrefillReq, spent_tokens: int) -> bool:
        """Lock its cached prefix if the rest fits. The last token is always computed."""
        cached_tokens = self.kv.lock_prefix(req, req.input_tokens - 1)
        uncached = req.input_tokens - cached_tokens
        if not (fits := self.fits(req, uncached)) or (
            spent_tokens and spent_tokens + self.round_up(uncached) >= self.keys.max_prefill_tokens
        ):
            if fits:
                self.scheduler.refuse(req, "room in a batch, within max_prefill_tokens")
            elif not req.refusal:
                self.scheduler.refuse(req, "to be accepted by `fits`, which refused it")
            self.kv.unlock_prefix(req)
            return False
        req.kv_tokens = req.cached_tokens = cached_tokens
        self.kv.take_row(req)
        return True

    def fits(self, req: PrefillReq, uncached_tokens: int) -> bool:
        """The whole prompt must fit, even if one chunk runs now: nothing is retracted here."""
        need, available = self.tokens_needed(uncached_tokens), self.available_tokens()
        if need <= available:
            return True
        self.scheduler.refuse(req, "{} tokens; {} are available", need, available)
        self.scheduler.reach("prefill_pool_full", req.rid)
        return False

    def on_full(self) -> None:
        """Some pool has no room for the request that is next."""

    def tokens_needed(self, uncached_tokens: int) -> int:
        return max(self.round_up(uncached_tokens), uncached_tokens + self.__extra_tokens)

    def available_tokens(self) -> int:
        return self.kv.available_pages() * self.page_size

    def extend(self, req: PrefillReq, budget_tokens: int) -> Row:
        start = req.kv_tokens
        count = min(req.input_tokens - start, budget_tokens)
        self.take_pages(req, count)
        req.kv_tokens += count
        self.chunked = req if req.kv_tokens < req.input_tokens else None
        return Row(req.rid, req.request, req.pages, start, count)

    def take_pages(self, req: PrefillReq, tokens: int) -> None:
        self.kv.take_pages(req, pages_for(tokens, self.page_size))

    def cache_computed(self, req: PrefillReq, tokens: int) -> None:
        if not self.keys.disable_radix_cache:
            self.kv.cache_prefix(req, tokens)

    def release(self, req: PrefillReq) -> None:
        self.kv.release_pages(req)

    def round_up(self, tokens: int) -> int:
        return round_up(tokens, self.page_size)
