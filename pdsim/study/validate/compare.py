"""Sets a prediction beside measurements, and judges the gap."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from pdsim.core.queues import STAGES
from pdsim.core.result import Result
from pdsim.study.validate.result import Comparison

Figures = Mapping[str, float | None]

METRICS = {
    "median_ttft_ms": "ms",
    "p99_ttft_ms": "ms",
    "median_tpot_ms": "ms",
    "output_throughput": "tokens/s",
    "mean_ttft_ms": "ms",
    "mean_tpot_ms": "ms",
    "p99_tpot_ms": "ms",
    "median_itl_ms": "ms",
    "p99_itl_ms": "ms",
    "median_e2e_latency_ms": "ms",
    "mean_e2e_latency_ms": "ms",
    "completed": "requests",
    "retractions": "requests",
    "total_cached_tokens": "tokens",
}
# Each figure that is judged, then what takes its place where a benchmark's file lacks it.
_CENTRAL = (
    ("median_ttft_ms", "mean_ttft_ms", "median_e2e_latency_ms", "mean_e2e_latency_ms"),
    ("median_tpot_ms", "mean_tpot_ms", "median_itl_ms"),
    ("output_throughput",),
)


class Tolerances(NamedTuple):
    central: float = 0.05
    tail: float = 0.15


def figures_of(result: Result) -> Figures:
    keys = asdict(result)
    stages = {name: summary.mean_ms for name, summary in result.stages.items()}
    return {name: keys[name] for name in METRICS} | stages


def compare_metrics(
    predicted: Figures, runs: Sequence[Figures], tolerances: Tolerances
) -> list[Comparison]:
    """A run of pdsim's own names every figure, if only as None. A benchmark names those it has."""
    named = {name for run in runs for name in run}
    central = (next((name for name in names if name in named), "") for names in _CENTRAL)
    judged = dict.fromkeys(central, tolerances.central) | {"p99_ttft_ms": tolerances.tail}
    judged = {name: tolerance for name, tolerance in judged.items() if name in named}
    rows = [_compare(name, unit, predicted, runs) for name, unit in METRICS.items()]
    return [_judge(row, judged[row.name]) if row.name in judged else row for row in rows]


def compare_stages(predicted: Figures, runs: Sequence[Figures]) -> list[Comparison]:
    rows = [_compare(name, "ms", predicted, runs) for name in STAGES]
    return [row for row in rows if row.runs]


def _compare(name: str, unit: str, figures: Figures, runs: Sequence[Figures]) -> Comparison:
    values = [float(value) for run in runs if (value := run.get(name)) is not None]
    predicted, measured = figures.get(name), statistics.median(values) if values else None
    error = spread = None
    if measured:
        error = None if predicted is None else predicted / measured - 1
        spread = (max(values) - min(values)) / measured if len(values) > 1 else None
    return Comparison(
        name=name,
        unit=unit,
        predicted=predicted,
        measured=measured,
        runs=values,
        error=error,
        spread=spread,
    )


def _judge(row: Comparison, tolerance: float) -> Comparison:
    """A figure that only one side has fails. One that neither has, such as the TPOT of one-token
    answers, is not judged."""
    if not row.predicted and not row.measured:
        return row
    passed = row.error is not None and abs(row.error) <= max(tolerance, row.spread or 0)
    return replace(row, tolerance=tolerance, passed=passed)
