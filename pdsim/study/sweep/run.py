"""A sweep, in order: one seed to find the leaders, their other seeds, then errors in the costs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_SEEDS
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import CostScale, Scenario
from pdsim.sim.trust import trust_in
from pdsim.study.sweep.capacity import capacity_of
from pdsim.study.sweep.journal import Journal
from pdsim.study.sweep.layouts import Candidate, Rivals, layouts_of
from pdsim.study.sweep.notes import notes_on
from pdsim.study.sweep.ranking import rank, ties_of
from pdsim.study.sweep.result import (
    Bracket,
    CostCase,
    Dropped,
    Objectives,
    Ranked,
    SweepResult,
    first_finding,
)
from pdsim.study.sweep.traffic import MOST_REQUESTS, Traffic
from pdsim.study.sweep.trial import Trial
from pdsim.workers.base import Workers

_MOST_RANKED_IN_FULL = 8
_MARGIN_FOR_SEEDS = 0.92  # a layout this near the best under the first seed may lead under all
_CLEAR_LEAD = 1.05  # less than this is within the noise of one seed


@dataclass(frozen=True)
class SweepOptions:
    objectives: Objectives
    vary: Mapping[str, Sequence[Any]]
    gpus: Sequence[int]
    tp_sizes: Sequence[int]
    seeds: int
    requests: int | None
    cost_error_percent: float
    is_full: bool = False  # find the goodput of every layout

    def __post_init__(self) -> None:
        objectives = self.objectives
        for flag, value, least, most in (
            ("--ttft-ms", objectives.ttft_ms, 0.001, 1e9),
            ("--tpot-ms", objectives.tpot_ms, 0.001, 1e9),
            ("--attainment-percent", objectives.attainment_percent, 1, 100),
            ("--seeds", self.seeds, 1, MAX_SEEDS),
            ("--requests", 10 if self.requests is None else self.requests, 10, MOST_REQUESTS),
            ("--cost-error-percent", self.cost_error_percent, 0, 90),
        ):
            if not least <= value <= most:
                raise InputError(f"{flag} {value:g} is not between {least:g} and {most:,.0f}")


class Sweep:
    """Making one checks the input, and simulates nothing."""

    def __init__(self, base: Scenario, options: SweepOptions) -> None:
        self._options = options
        candidates, self._unfit = layouts_of(base, options.vary, options.gpus, options.tp_sizes)
        self._candidates = {candidate.name: candidate for candidate in candidates}
        by_workload = {repr(each.scenario.workload): each.scenario for each in candidates}
        self._traffics = {key: Traffic(scenario) for key, scenario in by_workload.items()}
        self._found: dict[str, dict[int, Bracket]] = {name: {} for name in self._candidates}
        self._dropped: dict[str, Dropped] = {}
        error = options.cost_error_percent / 100
        scales = (round(1 - error, 9), round(1 + error, 9))
        self._errors = list(product(scales, scales)) if error and len(candidates) > 1 else []

    def run(
        self,
        workers: Workers,
        folder: Path | None,
        on_step: Callable[[str], None],
        on_progress: Callable[[int, int | None], None] | None,
    ) -> SweepResult:
        """Ctrl-C ends it early, and ranks what it has."""
        layouts, seeds = len(self._candidates), self._options.seeds
        done, total = 0, layouts * (seeds + len(self._errors))

        def count_trial() -> None:
            nonlocal done
            done += 1
            if on_progress:
                on_progress(done, total)

        on_step(f"{layouts:,} layouts, {total:,} searches, {workers.size} at a time")
        journal = Journal(folder, workers, count_trial)
        cost_cases, interrupted = [], False
        try:
            if self._options.is_full or layouts <= _MOST_RANKED_IN_FULL:
                self._search(journal, range(1))
            else:
                self._find_leaders(journal)
                total -= len(self._dropped) * (seeds - 1)
            self._search(journal, range(1, seeds))
            cost_cases = self._try_errors(journal)
        except KeyboardInterrupt:
            interrupted = True
        if journal.resumed:
            on_step(f"{journal.resumed:,} of the searches had been done before, in {folder}")
        return self._conclude(journal, cost_cases, interrupted)

    def _search(self, journal: Journal, seeds: range) -> None:
        kept = [each for name, each in self._candidates.items() if name not in self._dropped]
        pairs = list(product(kept, seeds))
        with closing(journal.settle([self._trial(*pair) for pair in pairs])) as results:
            for index, bracket in results:
                candidate, seed = pairs[index]
                self._found[candidate.name][seed] = bracket

    def _find_leaders(self, journal: Journal) -> None:
        """The likeliest go first, and the rest are asked only whether they can match those.

        The waves do not depend on the number of workers, and so neither does the result.
        """
        queues: defaultdict[Rivals, list[Candidate]] = defaultdict(list)
        for candidate in sorted(self._candidates.values(), key=self._estimate, reverse=True):
            queues[candidate.rivals].append(candidate)
        best: defaultdict[Rivals, float] = defaultdict(float)
        margin = _MARGIN_FOR_SEEDS if self._options.seeds > 1 else 1
        done = 0
        while wave := [each for queue in queues.values() for each in queue[done : 2 * done + 1]]:
            done = 2 * done + 1
            trials = [
                replace(self._trial(each, 0), at_least_per_s=margin * best[each.rivals] or None)
                for each in wave
            ]
            with closing(journal.settle(trials)) as results:
                for index, bracket in results:
                    each, bar = wave[index], trials[index].at_least_per_s
                    if bar and not bracket.passed and not bracket.with_finding:
                        how = "a run" if bracket.simulations else "arithmetic"
                        reason = f"its goodput is below {bar:.3g} requests/s, by {how}"
                        self._dropped[each.name] = Dropped(each.name, each.overrides, bar, reason)
                    else:
                        self._found[each.name][0] = bracket
                        best[each.rivals] = max(best[each.rivals], bracket.goodput_per_s)

    def _estimate(self, candidate: Candidate) -> float:
        sample = self._traffics[repr(candidate.scenario.workload)].sample
        return capacity_of(resolve(candidate.scenario), sample, self._options.objectives).estimate

    def _trial(self, candidate: Candidate, seed: int, error: tuple[float, float] = (1, 1)) -> Trial:
        scenario, options = candidate.scenario, self._options
        own = scenario.cost_scale
        scale = CostScale(own.prefill * error[0], own.decode * error[1])
        first = self._found[candidate.name].get(0)
        return Trial(
            scenario=replace(scenario, seed=scenario.seed + seed, cost_scale=scale),
            objectives=options.objectives,
            position=seed / options.seeds if scenario.workload.trace else 0,
            requests=options.requests,
            near_per_s=first.goodput_per_s if first else None,
        )

    def _try_errors(self, journal: Journal) -> list[CostCase]:
        """Only the winner is searched afresh. A rival is first tried at the rate that beats it."""
        layouts = self._ranking()
        if not self._errors or not _winner(layouts):
            return []
        chosen = self._candidates[layouts[0].name]
        rivals = [each for each in self._candidates.values() if each is not chosen]
        seed = _typical_seed(*layouts[:2]) if len(layouts) > 1 else 0
        trials = [self._trial(chosen, seed, error) for error in self._errors]
        cases = []
        for index, bracket in sorted(journal.settle(trials), key=lambda each: each[0]):
            per_gpu = bracket.goodput_per_s / chosen.gpus
            winner = chosen.name if per_gpu else None
            cases.append(CostCase(*self._errors[index], winner, per_gpu, per_gpu))
        pairs = list(product(cases, rivals))
        trials = [
            replace(
                self._trial(rival, seed, (case.prefill_scale, case.decode_scale)),
                at_least_per_s=case.chosen_goodput_per_gpu * rival.gpus * _CLEAR_LEAD,
            )
            for case, rival in pairs
        ]
        for index, bracket in sorted(journal.settle(trials), key=lambda each: each[0]):
            case, rival = pairs[index]
            if bracket.goodput_per_s / rival.gpus > case.goodput_per_gpu:
                case.winner, case.goodput_per_gpu = rival.name, bracket.goodput_per_s / rival.gpus
        return cases

    def _ranking(self) -> list[Ranked]:
        return rank(
            (self._candidates[name], [found[seed] for seed in sorted(found)])
            for name, found in self._found.items()
        )

    def _conclude(self, journal: Journal, cases: list[CostCase], interrupted: bool) -> SweepResult:
        layouts = self._ranking()
        winner = _winner(layouts)
        is_open = interrupted or any(layout.is_unbounded for layout in layouts)
        finding, _ = first_finding(layouts) or (None, [])
        return SweepResult(
            verdict=finding.verdict if finding else "inconclusive" if is_open else "ok",
            finding=finding,
            objectives=self._options.objectives,
            winner=winner,
            ties=ties_of(layouts) if winner else [],
            baseline=next((layout.name for layout in layouts if layout.colocated), None),
            layouts=layouts,
            unfit=self._unfit,
            dropped=[self._dropped[name] for name in self._candidates if name in self._dropped],
            cost_error_percent=self._options.cost_error_percent,
            cost_cases=cases,
            winner_changes=any(case.winner != winner for case in cases) if cases else None,
            simulations=journal.simulations,
            simulated_requests=journal.simulated_requests,
            notes=notes_on(layouts, list(self._traffics.values())),
            trust=trust_in(resolve(self._candidates[layouts[0].name].scenario)) if layouts else [],
            interrupted=interrupted,
        )


def _winner(layouts: list[Ranked]) -> str | None:
    is_ranked = layouts and not any(layout.is_unbounded for layout in layouts)
    return layouts[0].name if is_ranked and layouts[0].goodput_per_s else None


def _typical_seed(winner: Ranked, second: Ranked) -> int:
    """The one under which the winner's lead is nearest to its mean."""
    leads = [
        ahead.goodput_per_s / winner.gpus - behind.goodput_per_s / second.gpus
        for ahead, behind in zip(winner.seeds, second.seeds, strict=True)
    ]
    mean = winner.goodput_per_gpu - second.goodput_per_gpu
    return min(range(len(leads)), key=lambda seed: abs(leads[seed] - mean))
