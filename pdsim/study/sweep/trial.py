"""A worker's task: the highest rate of one layout, under one seed."""

from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from pdsim.core.result import RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.sim.cost import CostModel
from pdsim.sim.run import run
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
        objectives, sample = trial.objectives, self._traffic.sample
        answer_ms = sample.output_tokens * objectives.tpot_ms
        duration_s = max(_TTFTS_PER_RUN * objectives.ttft_ms, _ANSWERS_PER_RUN * answer_ms) / 1e3
        self._requests_per_rate = duration_s * sample.turns

    def run(self) -> Bracket:
        low, high = self._find_rungs()
        probes = list(self._probes.values())
        return Bracket(
            passed=None if low is None else self._probe(low, 1),
            failed=None if high is None else self._probe(high, 1),
            with_finding=next((probe for probe in probes if probe.finding), None),
            simulations=len(probes),
            simulated_requests=sum(probe.requests for probe in probes),
        )

    def _find_rungs(self) -> tuple[int | None, int | None]:
        trial, guess = self._trial, rung_near(self._guess_per_s())
        scout, full = partial(self._strain, share=_SCOUT_SHARE), partial(self._strain, share=1)
        lowest = guess - _DOUBLINGS_BELOW_GUESS * RUNGS_PER_DOUBLING
        # At the top, a whole run arrives within one TTFT objective, far faster than it is served.
        most_requests = trial.requests or self._traffic.most_requests
        highest = rung_near(most_requests / trial.objectives.ttft_ms * 1e3)
        highest = max(highest, guess + _DOUBLINGS_ABOVE_GUESS * RUNGS_PER_DOUBLING)
        if trial.at_least_per_s:
            lowest = rung_near(trial.at_least_per_s)
            if scout(lowest) > 1:
                return None, None
        rungs = range(lowest, max(lowest, highest) + 1)
        if trial.at_least_per_s or trial.near_per_s == 0:
            return climb(full, lowest, 4, rungs)
        if trial.near_per_s:
            return climb(full, rung_near(trial.near_per_s), 1, rungs)
        low, _ = climb(scout, guess, RUNGS_PER_DOUBLING, rungs, _SCOUT_PRECISION)
        return climb(full, lowest if low is None else low, 2, rungs)

    def _guess_per_s(self) -> float:
        """Half of what the GPUs could prefill, one prompt at a time."""
        layout = self._deployment.layouts["decode" if self._trial.scenario.colocated else "prefill"]
        tokens = round(self._traffic.sample.input_tokens)
        cost = CostModel(self._deployment, "prefill")
        prompt_ns = cost.prefill_ns([(0, tokens)], tokens * layout.dp_size)
        return layout.replicas * layout.dp_size * 1e9 / prompt_ns / 2

    def _strain(self, rung: int, share: float) -> float:
        return self._probe(rung, share).strain

    def _probe(self, rung: int, share: float) -> Probe:
        rate_per_s = rate_at(rung)
        needed = round(rate_per_s * self._requests_per_rate)
        wanted = self._trial.requests or max(_FEWEST_REQUESTS, needed)
        requests = min(wanted, self._traffic.most_requests)
        requests = max(round(requests * share), min(requests, _FEWEST_REQUESTS // 2))
        if (rung, requests) not in self._probes:
            workload, overrides = self._traffic.at(rate_per_s, requests)
            outcome = run(self._deployment, workload, RunOptions())
            self._probes[rung, requests] = judge_run(
                outcome, self._trial.objectives, rate_per_s, overrides, requests < needed
            )
        return self._probes[rung, requests]
