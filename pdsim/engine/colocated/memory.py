"""One pool for the prefix cache, for prompts and for the growth of running requests."""

from collections.abc import Collection
from itertools import chain
from typing import Any

from pdsim.core.batch import Row
from pdsim.core.queues import PREFILL_FORWARD
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.decode_memory import DecodeMemory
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
    """It also guesses how much more the requests that were admitted will need."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.forward: dict[int, DecodeReq] = scheduler.queues[PREFILL_FORWARD]
        self.__ratio, self.__steps_since = _FIRST_RATIO, 0

    def expected_tokens(self) -> float:
        ratio = max(_LEAST_RATIO, self.__ratio - self.__steps_since * _RATIO_DECAY)
        reqs = chain(self.running.values(), self.forward.values())
        return ratio * sum([self.tokens_to_come(req) for req in reqs])

    def tokens_to_come(self, req: DecodeReq) -> int:
        return max(0, min(req.max_new_tokens - max(0, req.output_tokens), self.clip_tokens))

    def count_steps(self, steps: int) -> None:
        self.__steps_since += steps

    def expect_afresh(self) -> None:
        self.__ratio, self.__steps_since = _FIRST_RATIO, 0

    def expect_as_of(self, survivors: Collection[DecodeReq]) -> None:
        """After a retraction: a little more than they have used so far."""
        used = sum([req.output_tokens + _TOKENS_AFTER_RETRACTION for req in survivors])
        allowed = sum([req.max_new_tokens for req in survivors])
        self.__ratio, self.__steps_since = min(1, used / allowed) if allowed else 1, 0

    def resume_budget(self) -> int:
        """Less what was promised to a prompt's later chunks."""
        lacking = [req.input_tokens - req.capacity_tokens for req in self.forward.values()]
        return super().resume_budget() - sum([self.round_up(n) for n in lacking if n > 0])

    def has_row(self) -> bool:
        return self.kv.rows_in_use < self.scheduler.capacity.max_running


class ColocatedBatcher(PrefillBatcher):
    def __init__(self, scheduler: Scheduler[Any], memory: ColocatedMemory) -> None:
        super().__init__(scheduler)
        self.memory = memory
        self.is_full = False  # as in SGLang, a refusal stands until some request leaves
        self.__promised_tokens = 0  # to the requests that this batch has admitted

    def form(self) -> tuple[list[Row], list[PrefillReq]]:
        self.__promised_tokens = 0
        return super().form()

    def has_row(self, batch_size: int) -> bool:
        self.is_full = self.is_full or not self.memory.has_row()
        return not self.is_full

    def fits(self, req: PrefillReq, uncached_tokens: int) -> bool:
        """With room for its whole output, and for a share of everyone else's."""
        output_tokens = min(req.max_new_tokens, self.memory.clip_tokens)
        need = max(self.tokens_needed(uncached_tokens), uncached_tokens + output_tokens)
        if need > (available := self.available_tokens()):
            self.scheduler.refuse(req, "{} tokens; {} are available", need, available)
            self.scheduler.reach("prefill_pool_full", req.rid)
            self.is_full = True
            return False
        self.__promised_tokens += output_tokens
        return True

    def on_full(self) -> None:
        self.is_full = True

    def available_tokens(self) -> int:
        memory = self.memory
        return memory.free_tokens() - int(memory.expected_tokens()) - self.__promised_tokens
