"""Decode's decisions about memory: the admission budget, growth, and the choice of victims."""

from collections.abc import Collection, Iterable
from typing import Any

from pdsim.core.pages import pages_for, round_up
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


class DecodeMemory(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.kv = scheduler.kv
        self.page_size = scheduler.page_size
        keys = scheduler.deployment.scenario.decode
        self.reserved_tokens = keys.num_reserved_decode_tokens
        self.clip_tokens = keys.clip_max_new_tokens
        queues: dict[str, dict[int, DecodeReq]] = scheduler.queues
        self.transfer, self.waiting = queues[DECODE_TRANSFER], queues[DECODE_WAITING]
        self.running, self.finishing = queues[DECODE_RUNNING], queues[DECODE_FINISHING]
        self.retracted = queues[DECODE_RETRACTED]

    # The budget

    def free_tokens(self) -> int:
        return self.kv.available_pages() * self.page_size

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
        return self.kv.rows_in_use < self.scheduler.capacity.rows

    def has_room_for(self, req: DecodeReq) -> bool:
        """In everything but pages. If not, it says why."""
        if not (has_row := self.has_row()):
            self.scheduler.refuse(req, "a row; {} are in use", self.kv.rows_in_use)
        return has_row

    # Pages

    def allocate(self, req: DecodeReq, tokens: int) -> None:
        req.pages, req.capacity_tokens = (), 0
        self.kv.take_row(req)
        self.kv.take_pages(req, pages_for(tokens, self.page_size))

    def release(self, req: DecodeReq) -> None:
        self.kv.release_pages(req)

    def full_requests(self) -> list[DecodeReq]:
        return [req for req in self.running.values() if req.kv_tokens >= req.capacity_tokens]

    def pages_lacking(self, reqs: Collection[DecodeReq]) -> int:
        """What these full requests need for their next step."""
        return len(reqs)

    def step_fits(self) -> bool:
        return self.pages_lacking(self.full_requests()) <= self.kv.available_pages()

    def grow(self) -> None:
        full = self.full_requests()
        self.kv.make_free(self.pages_lacking(full))
        for req in full:
            self.kv.take_pages(req, self.pages_lacking((req,)))

    def give_back(self, req: DecodeReq) -> None:
        """The pages that it took for drafts which were rejected."""
        used = pages_for(req.kv_tokens, self.page_size)
        if req.capacity_tokens > used * self.page_size:
            self.kv.trim_pages(req, used)

    def victims(self) -> Iterable[DecodeReq]:
        return self.running.values()

    def pick_victim(self) -> DecodeReq:
        """The least work lost, and the most memory gained."""
        return min(self.victims(), key=lambda req: (req.output_tokens, -req.input_tokens))

    def round_up(self, tokens: int) -> int:
        return round_up(tokens, self.page_size)
