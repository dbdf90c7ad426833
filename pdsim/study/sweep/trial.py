"""A worker's task: the highest rate of one layout, under one seed."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import sqrt

from msgspec import Struct

from pdsim.core.result import RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.sim.run import run
from pdsim.study.sweep.capacity import capacity_of
from pdsim.study.sweep.early_end import CannotPass, LateRequests
from pdsim.study.sweep.ladder import RUNGS_PER_DOUBLING, climb, rate_at, rung_near
from pdsim.study.sweep.probe import judge_run
from pdsim.study.sweep.result import Bracket, Objectives, Probe
from pdsim.study.sweep.traffic import Traffic

# An overload passes if its queue has no time to grow. Over 20 TTFT objectives that hides at most
# about 5% of one, and a decode batch has filled after a few of the slowest answers allowed.
_TTFTS_PER_RUN = 20
_ANSWERS_PER_RUN = 3
_FEWEST_REQUESTS = 300
_SCOUT_SHARE = 0.25  # of a full run's length
_SCOUT_PRECISION = 4  # rungs
_USUAL_SHARE = 0.7  # of the estimated capacity, at which the objectives are still met
_DOUBLINGS_BELOW_GUESS = _DOUBLINGS_ABOVE_GUESS = 8


class Trial(Struct, frozen=True, kw_only=True):
    scenario: Scenario
    objectives: Objectives
    position: float  # in a trace
    requests: int | None  # in each run, if the user chose
    near_per_s: float | None = None  # what a like trial found
    at_least_per_s: float | None = None  # a lower rate is of no interest


def run_trial(trial: Trial) -> Iterator[Bracket]:
    yield _Search(trial).run()


class _Search:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._deployment = resolve(trial.scenario)
        self._traffic = Traffic(trial.scenario, trial.position)
        self._probes: dict[tuple[int, int], Probe] = {}  # by rung and requests
        self._cut_short: dict[tuple[int, int], LateRequests] = {}
        objectives, sample = trial.objectives, self._traffic.sample
        answer_ms = sample.output_tokens * objectives.tpot_ms
        duration_s = max(_TTFTS_PER_RUN * objectives.ttft_ms, _ANSWERS_PER_RUN * answer_ms) / 1e3
        self._requests_per_rate = duration_s * sample.turns

    def run(self) -> Bracket:
        low, high = self._find_rungs()
        passed, failed = (None if rung is None else self._probe(rung, 1) for rung in (low, high))
        probes = list(self._probes.values())
        return Bracket(
            passed=passed,
            failed=failed,
            with_finding=next((probe for probe in probes if probe.finding), None),
            simulations=len(probes) + len(self._cut_short),
            simulated_requests=sum(probe.requests for probe in probes)
            + sum(late.submitted for late in self._cut_short.values()),
        )

    def _find_rungs(self) -> tuple[int | None, int | None]:
        trial = self._trial
        capacity = capacity_of(self._deployment, self._traffic.sample, trial.objectives)
        guess = rung_near(_USUAL_SHARE * capacity.estimate)
        scout, full = partial(self._strain, share=_SCOUT_SHARE), partial(self._strain, share=1)
        lowest = guess - _DOUBLINGS_BELOW_GUESS * RUNGS_PER_DOUBLING
        # At the top, a whole run arrives within one TTFT objective, far faster than it is served.
        most_requests = trial.requests or self._traffic.most_requests
        highest = rung_near(most_requests / trial.objectives.ttft_ms * 1e3)
        highest = max(highest, guess + _DOUBLINGS_ABOVE_GUESS * RUNGS_PER_DOUBLING)
        if trial.at_least_per_s:
            lowest = rung_near(trial.at_least_per_s)
            is_ruled_out = trial.at_least_per_s > capacity.bound and not self._is_short(lowest, 1)
            if is_ruled_out or scout(lowest) > 1 or full(lowest) > 1:
                return None, None
        rungs = range(lowest, max(lowest, highest) + 1)
        if trial.at_least_per_s:
            return climb(full, lowest, 1, rungs)
        if trial.near_per_s == 0:
            return climb(full, lowest, 4, rungs)
        if trial.near_per_s:
            return climb(full, rung_near(trial.near_per_s), 1, rungs)
        low, _ = climb(scout, guess, _SCOUT_PRECISION, rungs, _SCOUT_PRECISION)
        return climb(full, lowest if low is None else low, 1, rungs)

    def _strain(self, rung: int, share: float) -> float:
        key = rung, self._requests(rung, share)
        with suppress(CannotPass):
            if key not in self._cut_short:
                return self._probe(rung, share, may_end_early=True).strain
        # A guess, to aim the next run by: the greater the overload, the sooner a run is lost.
        return sqrt(1 / self._cut_short[key].share_run)

    def _requests(self, rung: int, share: float) -> int:
        wanted = self._trial.requests or max(_FEWEST_REQUESTS, self._needed(rung))
        requests = min(wanted, self._traffic.most_requests)
        return max(round(requests * share), min(requests, _FEWEST_REQUESTS // 2))

    def _needed(self, rung: int) -> int:
        return round(rate_at(rung) * self._requests_per_rate)

    def _is_short(self, rung: int, share: float) -> bool:
        return self._requests(rung, share) < self._needed(rung)

    def _probe(self, rung: int, share: float, may_end_early: bool = False) -> Probe:
        objectives, requests = self._trial.objectives, self._requests(rung, share)
        if (rung, requests) not in self._probes:
            workload, overrides = self._traffic.at(rate_at(rung), requests)
            late = LateRequests(objectives, workload.total or requests)
            try:
                options = RunOptions(observers=(late,) * may_end_early)
                outcome = run(self._deployment, workload, options)
            except CannotPass:
                self._cut_short[rung, requests] = late
                raise
            self._probes[rung, requests] = judge_run(
                outcome, objectives, rate_at(rung), overrides, self._is_short(rung, share)
            )
        return self._probes[rung, requests]
