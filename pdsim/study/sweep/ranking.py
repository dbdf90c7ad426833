"""From each layout's searches to a ranking."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from pdsim.study.sweep.ladder import RUNGS_PER_DOUBLING
from pdsim.study.sweep.layouts import Candidate
from pdsim.study.sweep.result import Bracket, Ranked

_ONE_RUNG = 2 ** (1 / RUNGS_PER_DOUBLING)


def rank(searched: Iterable[tuple[Candidate, list[Bracket]]]) -> list[Ranked]:
    layouts = [_over_seeds(candidate, seeds) for candidate, seeds in searched if seeds]
    layouts.sort(key=lambda each: (-each.goodput_per_gpu, each.median_tpot_ms or 0))
    shortest_ms = float("inf")
    for layout in layouts:
        if layout.median_tpot_ms is not None and layout.median_tpot_ms < shortest_ms:
            layout.is_pareto, shortest_ms = True, layout.median_tpot_ms
    return layouts


def ties_of(layouts: list[Ranked]) -> list[str]:
    """Those that may match the best under some seed: a true rate is up to a rung higher.

    A seed gives every layout the same requests, so most of the spread over seeds is shared.
    """
    best, *others = layouts
    return [
        other.name
        for other in others
        if any(
            theirs.goodput_per_s / other.gpus * _ONE_RUNG > ours.goodput_per_s / best.gpus
            for ours, theirs in zip(best.seeds, other.seeds, strict=False)  # if interrupted
        )
    ]


def _over_seeds(candidate: Candidate, seeds: list[Bracket]) -> Ranked:
    rates = [bracket.goodput_per_s for bracket in seeds]
    passed = [bracket.passed for bracket in seeds if bracket.passed]
    limits = Counter(bracket.failed.limit for bracket in seeds if bracket.failed)
    return Ranked(
        name=candidate.name,
        overrides=candidate.overrides,
        colocated=candidate.scenario.colocated,
        gpus=candidate.gpus,
        goodput_per_s=fmean(rates),
        goodput_per_gpu=fmean(rates) / candidate.gpus,
        lowest_per_s=min(rates),
        highest_per_s=max(rates),
        limit=limits.most_common(1)[0][0] if limits else None,
        ttft_ms=_mean(probe.ttft_ms for probe in passed),
        tpot_ms=_mean(probe.tpot_ms for probe in passed),
        median_tpot_ms=_mean(probe.median_tpot_ms for probe in passed),
        seeds=seeds,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
