"""Plain decode steps run in one go: the rank offers a horizon, and the world runs up to it."""

from typing import cast

from pdsim.core.batch import Horizon, MultiStepOutput
from pdsim.core.events import Streamed
from pdsim.engine.colocated.scheduler import ColocatedScheduler
from pdsim.engine.decode import DecodeScheduler
from pdsim.shortcuts.lookahead import SparePages

_ENDLESS = 1 << 40


class MultiStepDecode(DecodeScheduler):
    def horizon(self) -> Horizon | None:
        steps, short = _ENDLESS, 1 - self.overlap
        for req in self.running.values():
            # Up to its last page, and short of the result that ends it.
            end = req.final_kv_tokens - short
            left = (end if end < req.capacity_tokens else req.capacity_tokens) - req.kv_tokens
            if left < steps:
                steps = left
        if self.kv.pages.free < 0 and self.running:
            steps = min(steps, self.__steps_before_eviction())
        return Horizon(steps, self.overlap) if steps > 0 else None

    def catch_up(self, stepped: MultiStepOutput) -> None:
        reqs, steps = self.running.values(), stepped.steps
        for req in reqs:
            req.kv_tokens += steps
        if stepped.tokens:
            self.note_tokens(reqs, stepped.tokens[-len(reqs) :])
        if self.is_leader and reqs:
            self.emit(Streamed(list(self.running), stepped.tokens, steps, stepped.cadence))

    def __steps_before_eviction(self) -> int:
        """In an overdrawn pool, a step that begins a spare page may have to evict for it."""
        kv, size = cast(SparePages, self.kv), self.page_size
        pages_each, more = divmod(kv.unused_pages(), len(self.running))
        left_in_page = sorted([-req.kv_tokens % size for req in self.running.values()])
        return pages_each * size + left_in_page[more]


class MultiStepColocated(MultiStepDecode, ColocatedScheduler):
    def catch_up(self, stepped: MultiStepOutput) -> None:
        self.memory.count_steps(stepped.steps if self.running else 0)
        super().catch_up(stepped)
