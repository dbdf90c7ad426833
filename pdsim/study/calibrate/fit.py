"""Least squares. The forward fit adjusts the simulator's own cost model, not a copy of it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from pdsim.core.timings import BatchTiming
from pdsim.scenario.calibration import Residual
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.hardware import Efficiency, Hardware, Overhead, Tiles, for_own_executor
from pdsim.sim.cost import CostModel
from pdsim.study.calibrate.solver import Floats, minimise

# A term that the timings say little of stays near its start: being wrong by a factor of e costs
# as much as missing one timing by this share. A layer's small kernels cost much the same on any
# GPU, and are hard to tell from reading its weights, so they are held more firmly.
_PRIOR_WEIGHTS = np.array([0.02, 0.02, 0.02, 0.02, 0.2, 0.02, 0.02])
MOST_OF_A_PEAK = 0.95
_START_REQUEST_US, _START_ATTENTION_QUERIES = 2.0, 256.0
_FACTORED_TOKENS = 2048  # above this, a part-filled wave of tiles is a small share of a pass


def fit_forward(
    deployment: Deployment, batches: Sequence[BatchTiming], token_multiple: int, has_peaks: bool
) -> tuple[Hardware, dict[str, Residual]]:
    """For pdsim's own executor. The residuals are taken before any factor for a number of tiles."""
    base = deployment.hardware
    batches = medians(batches)
    measured = np.array([batch.time_ms for batch in batches])
    is_tiled = token_multiple > 1

    def hardware(terms: Floats) -> Hardware:
        matmul, attention, memory, kv_memory, layer_us, request_us, queries = terms.tolist()
        return replace(
            base,
            efficiency=Efficiency(matmul, attention, memory, kv_memory),
            overhead=replace(base.overhead, layer_us=layer_us, request_us=request_us),
            tiles=Tiles(token_multiple, queries if is_tiled else 0),
        )

    def predicted(candidate: Hardware) -> Floats:
        return _predict_ms(replace(deployment, hardware=candidate), batches)

    shares = base.efficiency
    start = np.array(
        [
            *(shares.matmul, shares.attention, shares.memory, shares.kv_memory or shares.memory),
            *(base.overhead.layer_us or 1, _START_REQUEST_US, _START_ATTENTION_QUERIES),
        ]
    )
    # Slow every term alike first, for a device that is nothing like the base profile's.
    slowdown = float(np.median(measured / predicted(hardware(start))))
    start *= [*[1 / slowdown] * 4, slowdown, slowdown, 1]

    def misfit(logs: Floats) -> Floats:
        terms = start * np.exp(logs)
        errors = np.log(predicted(hardware(terms)) / measured)
        # Reading weights and the small kernels look alike, so a fit would trade one past its peak.
        beyond_peaks = has_peaks * np.maximum(0, np.log(terms[:4] / MOST_OF_A_PEAK))
        return np.concatenate([errors, _PRIOR_WEIGHTS * logs, beyond_peaks])

    fitted = hardware(start * np.exp(minimise(misfit, np.zeros(len(start)))))
    smooth = predicted(fitted)
    residuals = residuals_by_kind(batches, smooth)
    if is_tiled:
        count = _FACTORED_TOKENS // token_multiple
        doubled = replace(fitted, tiles=replace(fitted.tiles, factors=(2.0,) * count))
        factors = _tile_factors(batches, measured - smooth, predicted(doubled) - smooth, doubled)
        fitted = replace(fitted, tiles=replace(fitted.tiles, factors=factors))
    return fitted, residuals


def slowness(deployment: Deployment, batches: Sequence[BatchTiming]) -> float:
    """How many times longer these took than they would at the profile's peaks, in the median."""
    plain, scenario = for_own_executor(deployment.hardware), deployment.scenario
    ideal = replace(plain, efficiency=Efficiency(1, 1, 1), overhead=Overhead(0))
    bare = replace(deployment, hardware=ideal, scenario=replace(scenario, engine=None))
    least_ms = _predict_ms(bare, batches)
    return float(np.median([batch.time_ms for batch in batches] / least_ms))


def fit_sum(
    rows: Sequence[Sequence[float]], totals: Sequence[float]
) -> tuple[list[float], Residual]:
    """A cost, never negative, for each column, that best gives the totals in relative terms.

    Equal rows count once, at their median.
    """
    repeats = defaultdict(list)
    for row, total in zip(rows, totals, strict=True):
        repeats[tuple(row)].append(total)
    measured = np.array([statistics.median(each) for each in repeats.values()])
    columns = np.array(list(repeats), dtype=np.float64)
    relative, width = columns / measured[:, None], columns.shape[1]
    scales = np.maximum(np.linalg.norm(relative, axis=0), 1e-30)
    # With so few columns, trying every subset is the simplest exact method.
    candidates = []
    for size in range(1, min(width, len(measured)) + 1):
        for subset in map(list, combinations(range(width), size)):
            costs = np.zeros(width)
            scaled = (relative / scales)[:, subset]
            costs[subset] = np.linalg.lstsq(scaled, np.ones(len(measured)), rcond=None)[0]
            if costs.min() >= 0:
                candidates.append(costs / scales)
    best = min(candidates, key=lambda costs: round(float(np.square(relative @ costs - 1).sum()), 9))
    return best.tolist(), residual_of(columns @ best, measured)


def residual_of(predicted: Floats, measured: Floats) -> Residual:
    percents = 100 * np.abs(predicted / measured - 1)
    return Residual(len(percents), float(np.median(percents)), float(percents.max()))


def residuals_by_kind(batches: Sequence[BatchTiming], predicted: Floats) -> dict[str, Residual]:
    measured, residuals = np.array([batch.time_ms for batch in batches]), {}
    for kind in ("prefill", "decode"):
        if chosen := [index for index, batch in enumerate(batches) if batch.kind == kind]:
            residuals[kind] = residual_of(predicted[chosen], measured[chosen])
    return residuals


def medians(
    batches: Iterable[BatchTiming], median: Callable[[list[float]], float] = statistics.median
) -> list[BatchTiming]:
    repeats = defaultdict(list)
    for batch in batches:
        repeats[replace(batch, time_ms=1, launch_ms=None)].append(batch.time_ms)
    return [replace(shape, time_ms=median(times)) for shape, times in repeats.items()]


def _predict_ms(deployment: Deployment, batches: Sequence[BatchTiming]) -> Floats:
    prefill, decode = CostModel(deployment, "prefill"), CostModel(deployment, "decode")

    def time_ns(batch: BatchTiming) -> int:
        size, new, cached = batch.batch_size, batch.new_tokens, batch.cached_tokens
        if batch.kind == "prefill":
            return prefill.prefill_ns([(cached, new)] * size, size * new)
        return decode.decode_ns(size, size * (cached + 1), size)[0]

    return np.array([time_ns(batch) / 1e6 for batch in batches])


def _tile_factors(
    batches: Sequence[BatchTiming], excess_ms: Floats, scaled_ms: Floats, hardware: Hardware
) -> tuple[float, ...]:
    """From prompts with no cached tokens, where attention's errors cannot leak in."""
    by_tiles = defaultdict(list)
    for batch, excess, scaled in zip(batches, excess_ms.tolist(), scaled_ms.tolist(), strict=True):
        if scaled and not batch.cached_tokens:
            tiles = -(-batch.batch_size * batch.new_tokens // hardware.tiles.tokens)
            by_tiles[tiles].append(max(0.1, 1 + excess / scaled))
    counts = range(1, len(hardware.tiles.factors) + 1)
    return tuple(statistics.median(by_tiles[tiles] or [1.0]) for tiles in counts)
