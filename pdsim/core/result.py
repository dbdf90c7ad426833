"""The result of a serving run, and the options that a backend is given for one."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from pdsim.core.batch import Batch
from pdsim.core.events import Observer
from pdsim.core.findings import Finding, Verdict
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.messages import Outcome
from pdsim.core.queues import PUSH

ForwardObserver = Callable[[int, int, int, Batch], None]  # node, start and end in nanoseconds


class Summary(Struct, frozen=True):
    mean_ms: float
    median_ms: float
    p99_ms: float


class Result(Struct, kw_only=True):
    """Latencies are None when no request gave one."""

    schema: int = 1
    verdict: Verdict
    finding: Finding | None
    backend: str
    transport: str | None = None
    digest: str
    tokens_digest: str | None
    submitted: int
    completed: int
    rejected: int
    failed: int
    aborted: int
    unfinished: int
    total_input_tokens: int
    total_output_tokens: int
    total_cached_tokens: int
    retractions: int
    duration: float
    request_throughput: float
    output_throughput: float
    mean_ttft_ms: float | None
    median_ttft_ms: float | None
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    median_tpot_ms: float | None
    p99_tpot_ms: float | None
    mean_itl_ms: float | None
    median_itl_ms: float | None
    p99_itl_ms: float | None
    mean_e2e_latency_ms: float | None
    median_e2e_latency_ms: float | None
    p99_e2e_latency_ms: float | None
    stages: dict[str, Summary]
    # Mean milliseconds on the path to the first token, in order; they add up to mean_ttft_ms.
    ttft_breakdown_ms: dict[str, float]
    events: int
    features: dict[str, float] = {}  # figures of the scheduler's features that are on
    skipped_checks: list[str] = []
    notes: list[str] = []
    trust: list[str] = []  # in the times of a simulation


class RequestRecord(Struct, gc=False):
    """One sample of one request. Times are nanoseconds into the run, and -1 if never."""

    id: int
    sample: int
    input_tokens: int
    arrived_ns: int
    outcome: Outcome | Literal["unfinished"] = "unfinished"
    reason: str = ""
    output_tokens: int = 0
    cached_tokens: int = 0
    retractions: int = 0
    first_token_ns: int = -1
    last_token_ns: int = -1
    prefill_replica: int = -1
    decode_replica: int = -1
    stage_ends_ns: MutableSequence[int] = []  # in the order of its life cycle's stages
    tokens: list[int] | None = None  # where they are computed

    # Of a completed request.

    @property
    def ttft_ms(self) -> float:
        return (self.first_token_ns - self.arrived_ns) / 1e6

    @property
    def tpot_ms(self) -> float:
        """0 for an answer of one token."""
        return (self.last_token_ns - self.first_token_ns) / max(1, self.output_tokens - 1) / 1e6

    @property
    def e2e_latency_ms(self) -> float:
        return (self.last_token_ns - self.arrived_ns) / 1e6


@dataclass
class Run:
    result: Result
    requests: list[RequestRecord]
    life_cycle: LifeCycle = PUSH
    pieces_run: frozenset[str] = frozenset()  # of patches


@dataclass(frozen=True)
class RunOptions:
    transport: str | None = None
    literal: bool = False  # simulate every poll and every decode step
    timeout_s: float | None = None  # of wall time, for real processes
    sglang_python: str | None = None
    observers: tuple[Observer, ...] = ()
    on_forward: ForwardObserver | None = None  # only the simulator calls it
    # Called now and then with the requests resolved so far, and the total if it is known.
    on_progress: Callable[[int, int | None], None] | None = None
    # For an outside engine: its interpreter, a source tree of it, and a folder for its logs.
    engine_python: str | None = None
    engine_path: str | None = None
    engine_logs: str | None = None
