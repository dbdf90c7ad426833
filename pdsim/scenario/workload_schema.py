"""The `workload` block of a scenario."""

from typing import Annotated, Literal

from msgspec import Meta

from pdsim.core.keys import Count, Keys, NonNegative, Rate, Size
from pdsim.core.limits import MAX_REQUESTS, MAX_SAMPLES
from pdsim.scenario.distributions import Distribution

DEFAULT_REQUESTS = 1000
DEFAULT_RATE_PER_S = 8

Samples = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
DateOrder = Literal["day-first", "month-first"]


class Scripted(Keys):
    """One request. Its id is its place in the script, from 0."""

    at_s: Annotated[float, Meta(ge=0, le=1e6)] = 0  # from the run's start, so never a Unix time
    input_tokens: Size = 1024
    output_tokens: Size = 256
    max_new_tokens: Size | None = None
    # The first `prefix_tokens` are shared by every request that names the same `prefix`.
    prefix: Count = 0
    prefix_tokens: Count = 0
    # Real tokens, in place of `input_tokens`.
    input_ids: Annotated[tuple[Count, ...], Meta(min_length=1)] | None = None
    samples: Samples = 1
    reject_first_token: bool = False
    adapter: Count = 0  # 0 is the base model
    priority: Count = 0


class WorkloadKeys(Keys):
    """Prompts are generated, unless there is a `trace` or a `script`."""

    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] | None = None  # None: 1000, or the trace
    # None: the trace's own times, or all at once under `max_concurrency`, or else 8.
    rate_per_s: Rate | None = None
    input_tokens: Size | Distribution = 1024
    output_tokens: Size | Distribution = 256
    max_new_tokens: Size | None = None
    trace: str | None = None
    script: tuple[Scripted, ...] | None = None
    samples: Samples = 1
    burstiness: Rate = 1  # the gamma shape of the gaps: 1 is Poisson, less is burstier
    max_concurrency: Size | None = None
    pause_s: NonNegative | Distribution = 0  # from an answer to its client's next request
    prefix_tokens: Count = 0  # each prompt starts with one of `prefixes` shared openings
    prefixes: Size = 1
    turns: Size | Distribution = 1
    turn_input_tokens: Size | Distribution = 128  # what a later turn adds, after the last answer
    start_s: NonNegative = 0  # from the trace's first request, before any speed-up
    end_s: NonNegative | None = None
    speedup: Rate = 1
    date_order: DateOrder | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None  # None: Unix time's, or the format's
    block_size: Size | None = None  # the tokens that a hash id stands for

    @property
    def request_count(self) -> int | None:
        """How many requests there are at most, where the scenario alone says so."""
        if self.script is not None:
            return len(self.script)
        return self.requests or (DEFAULT_REQUESTS if self.trace is None else None)
