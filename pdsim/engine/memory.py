"""Decode's memory: the admission budget, growth, and the choice of victims.

A running request takes pages ahead of need, so that its KV stays in a few runs and a step rarely
allocates. Those spare pages count as free and are taken back on demand, so every decision is the
one that allocating page by page would give.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from pdsim.core.pages import cut, join, pages_for
from pdsim.core.queues import (
    DECODE_FINISHING,
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DECODE_TRANSFER,
    DECODE_WAITING,
)
from pdsim.engine.parts import Part
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Scheduler

_LOOKAHEAD_TOKENS = 1024


class DecodeMemory(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.pool = scheduler.pages
        self.page_size = scheduler.page_size
        keys = scheduler.deployment.scenario.decode
        self.reserved_tokens = keys.num_reserved_decode_tokens
        self.clip_tokens = keys.clip_max_new_tokens
        queues: dict[str, dict[int, DecodeReq]] = scheduler.queues
        self.transfer, self.waiting = queues[DECODE_TRANSFER], queues[DECODE_WAITING]
        self.running, self.finishing = queues[DECODE_RUNNING], queues[DECODE_FINISHING]
        self.retracted = queues[DECODE_RETRACTED]
        self.rows_in_use = 0

    # The budget

    def free_tokens(self) -> int:
        size = self.page_size
        spare = sum([(req.capacity_tokens - req.kv_tokens) // size for req in self.growing()])
        return (self.pool.free + spare) * size

    def reservation_tokens(self) -> int:
        return self.reserved_tokens * (len(self.running) + len(self.transfer) + len(self.waiting))

    def retractable_tokens(self) -> int:
        return sum([req.kv_tokens for req in self.running.values()]) + len(self.running)

    def longest_tokens(self, req: DecodeReq) -> int:
        clip = self.clip_tokens
        return req.input_tokens + (req.max_new_tokens if req.max_new_tokens < clip else clip)

    def admission_budget(self, retractable_tokens: int) -> int:
        """Leave each request its reserve, and the longest one room to finish alone."""
        longest = max([0, *map(self.longest_tokens, self.running.values())])
        return self.free_tokens() - max(self.reservation_tokens(), longest - retractable_tokens)

    def admission_need(self, req: DecodeReq, retractable_tokens: int) -> int:
        return max(self.admission_charge(req), self.longest_tokens(req) - retractable_tokens)

    def admission_charge(self, req: DecodeReq) -> int:
        return max(req.input_tokens + self.reserved_tokens, self.round_up(req.input_tokens))

    def resume_budget(self) -> int:
        return self.free_tokens() - self.reservation_tokens()

    def resume_need(self, req: DecodeReq) -> int:
        """Never more than the pool, or a long request could not come back."""
        tokens = req.kv_tokens + 1
        wanted = max(tokens + self.reserved_tokens, self.round_up(tokens))
        return min(wanted, self.scheduler.pool_tokens)

    def has_row(self) -> bool:
        return self.rows_in_use < self.scheduler.capacity.rows

    # Pages

    def allocate(self, req: DecodeReq, tokens: int) -> None:
        count = pages_for(tokens, self.page_size)
        if count > self.pool.free:
            self.take_back_spare()
        req.pages = self.pool.take(req.rid, count)
        req.capacity_tokens = count * self.page_size
        self.rows_in_use += 1

    def release(self, req: DecodeReq) -> None:
        if req.pages:
            self.pool.give(req.rid, req.pages)
            req.pages, req.capacity_tokens = (), 0
            self.rows_in_use -= 1

    def full_requests(self) -> list[DecodeReq]:
        return [req for req in self.running.values() if req.kv_tokens >= req.capacity_tokens]

    def step_fits(self) -> bool:
        """Whether each request that crosses a page boundary can have a page."""
        if len(self.full_requests()) <= self.pool.free:
            return True
        self.take_back_spare()
        return len(self.full_requests()) <= self.pool.free

    def grow(self) -> None:
        share = max(1, self.pool.free // len(self.running))
        for req in self.full_requests():
            count = min(self.lookahead_pages(req), share)
            req.pages = join(req.pages, self.pool.take(req.rid, count))
            req.capacity_tokens += count * self.page_size

    def lookahead_pages(self, req: DecodeReq) -> int:
        # One more than the last step needs, for the step that overlap runs past the end.
        tokens = min(req.final_kv_tokens + 1 - req.kv_tokens, _LOOKAHEAD_TOKENS)
        return pages_for(tokens, self.page_size)

    def take_back_spare(self) -> None:
        for req in self.growing():
            used, held = pages_for(req.kv_tokens, self.page_size), req.capacity_tokens
            if held > used * self.page_size:
                self.pool.give(req.rid, cut(req.pages, used, held // self.page_size))
                req.pages, req.capacity_tokens = cut(req.pages, 0, used), used * self.page_size

    def pick_victim(self) -> DecodeReq:
        """The least work lost, and the most memory gained."""
        return min(self.running.values(), key=lambda req: (req.output_tokens, -req.input_tokens))

    def growing(self) -> Iterable[DecodeReq]:
        return chain(self.running.values(), self.finishing.values())

    def round_up(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size) * self.page_size
