"""What `pdsim sweep` gives."""

from typing import Literal

from msgspec import Struct

from pdsim.core.findings import Finding, Verdict


class Objectives(Struct, frozen=True):
    """A rate is met if this share of the requests complete within both limits."""

    ttft_ms: float
    tpot_ms: float
    attainment_percent: float


class Probe(Struct, kw_only=True):
    """One simulation. Latencies are None when no request gave one."""

    rate_per_s: float
    requests: int
    overrides: list[str]  # after the layout's own, these make `pdsim run` repeat it
    is_short: bool  # it lasted less than the objectives call for
    attainment_percent: float
    strain: float  # latency over its objective, at the attainment percentile: 1 or less passes
    ttft_ms: float | None  # at that percentile
    tpot_ms: float | None
    median_tpot_ms: float | None
    limit: str | None  # what most of those that missed were held up by
    finding: Finding | None
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.strain <= 1


class Bracket(Struct, kw_only=True):
    """One search: the highest rate that passed, and the next, which did not."""

    passed: Probe | None
    failed: Probe | None
    with_finding: Probe | None  # the first that had one
    simulations: int
    simulated_requests: int

    @property
    def goodput_per_s(self) -> float:
        return self.passed.rate_per_s if self.passed else 0.0


class Ranked(Struct, kw_only=True):
    name: str
    overrides: list[str]
    colocated: bool
    gpus: int
    goodput_per_s: float  # the mean over seeds
    goodput_per_gpu: float
    lowest_per_s: float
    highest_per_s: float
    limit: str | None
    ttft_ms: float | None  # these three are means over the seeds that found a rate
    tpot_ms: float | None
    median_tpot_ms: float | None
    is_pareto: bool = False  # no other has both more goodput per GPU and a shorter median TPOT
    seeds: list[Bracket]

    @property
    def is_unbounded(self) -> bool:
        """A run was too short to overload it at any rate, so its goodput says nothing."""
        return any(bracket.passed and not bracket.failed for bracket in self.seeds)


class Unfit(Struct):
    name: str
    overrides: list[str]
    reason: str


class Dropped(Struct):
    """It cannot match the best of its kind on as many GPUs, so its goodput was not sought."""

    name: str
    overrides: list[str]
    below_per_s: float
    reason: str


class CostCase(Struct):
    """Who wins if forward passes take this many times what the cost model says."""

    prefill_scale: float
    decode_scale: float
    winner: str | None
    goodput_per_gpu: float
    chosen_goodput_per_gpu: float  # of the layout that won without the error


class SweepResult(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["sweep"] = "sweep"
    verdict: Verdict
    finding: Finding | None = None
    objectives: Objectives
    winner: str | None  # None if no layout meets them at any rate, or one does at every rate
    ties: list[str] = []  # as good as the winner under some seed
    baseline: str | None = None  # the best colocated layout
    layouts: list[Ranked]  # best first
    unfit: list[Unfit]
    dropped: list[Dropped] = []
    cost_error_percent: float
    cost_cases: list[CostCase] = []
    winner_changes: bool | None = None  # None if that was not tried
    simulations: int
    simulated_requests: int
    notes: list[str] = []
    trust: list[str] = []
    interrupted: bool = False


def first_finding(layouts: list[Ranked]) -> tuple[Finding, list[str]] | None:
    """With the overrides that give its run."""
    for layout in layouts:
        for bracket in layout.seeds:
            if (probe := bracket.with_finding) and probe.finding:
                return probe.finding, layout.overrides + probe.overrides
    return None
