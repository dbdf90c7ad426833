"""The blocks of a scenario that switch on a feature of the scheduler."""

from typing import Annotated

from msgspec import Meta

from pdsim.core.keys import Count, Keys, NonNegative, Size
from pdsim.core.metadata import MAX_DRAFT_TOKENS

MAX_ADAPTERS = 10_000
MAX_PRIORITY_LEVELS = 64


class Speculative(Keys):
    # What a step verifies for each request: its last token, and the drafts after it.
    num_draft_tokens: Annotated[int, Meta(ge=2, le=MAX_DRAFT_TOKENS)] = 4
    accept_length: Annotated[float, Meta(ge=1)] | None = None  # a step's mean yield

    @property
    def mean_accepted(self) -> float:
        return self.accept_length or 0.6 * self.num_draft_tokens


class Lora(Keys):
    adapters: Annotated[int, Meta(ge=1, le=MAX_ADAPTERS)] = 8  # numbered from 1
    max_loras_per_batch: Size = 8  # the slots on each rank; the base model takes one too
    pinned: Count = 0  # the first adapters, which keep their slots
    max_lora_rank: Size = 16


class Priority(Keys):
    # How generated and traced requests divide between priority 0, 1 and so on.
    shares: Annotated[
        tuple[NonNegative, ...], Meta(min_length=1, max_length=MAX_PRIORITY_LEVELS)
    ] = (1, 1)
    preemption_threshold: Count = 0  # a request preempts those that it exceeds by more
