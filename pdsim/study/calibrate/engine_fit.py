"""Fits a profile to another engine's timings of single batches, which often say little of a term.

A first, cautious fit shows which terms they determine. Only those move in the second.
"""

import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from math import log
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pdsim.core.timings import BatchTiming
from pdsim.scenario.calibration import Residual
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.hardware import Hardware
from pdsim.sim.cost import CostModel
from pdsim.study.calibrate.fit import MOST_OF_A_PEAK, medians, residuals_by_kind
from pdsim.study.calibrate.solver import Floats, determined, minimise, slopes_at
from pdsim.study.calibrate.terms import (
    HOST,
    NARROW_BATCHES,
    TERMS,
    engine_in,
    scaled,
    shares_of_peaks,
)

# Moving a term by a factor of e costs as much as missing one timing by this share.
_CAUTIOUS, _FREE = 0.05, 0.015
# A term is determined if that factor would move the timings, taken together, by this share.
LEAST_EFFECT = 0.035
_NARROW_BATCH_STARTS = (1, 6)


class EngineFit(NamedTuple):
    hardware: Hardware
    residuals: dict[str, Residual]
    determined: list[str]


def fit_engine(deployment: Deployment, timings: Sequence[BatchTiming]) -> EngineFit:
    # The first pass of a shape compiles kernels, so of two the faster counts.
    base, batches = deployment.hardware, medians(timings, statistics.median_low)
    if not batches:
        return EngineFit(scaled(base, {}), {}, [])
    measured = np.array([batch.time_ms for batch in batches])

    def hardware(logs: Floats) -> Hardware:
        return scaled(base, dict(zip(TERMS, np.exp(logs).tolist(), strict=True)))

    def errors(logs: Floats) -> Floats:
        predicted = predict_ms(replace(deployment, hardware=hardware(logs)), batches)
        return np.array(np.log(predicted / measured))

    def misfit(logs: Floats, prior: float) -> Floats:
        return np.concatenate([errors(logs), prior * logs, beyond_peaks(hardware(logs))])

    fits = [
        minimise(lambda logs: misfit(logs, _CAUTIOUS), start, iterations=12)
        for start in _starts(deployment, batches)
    ]
    cautious = min(fits, key=lambda logs: float(np.square(misfit(logs, _CAUTIOUS)).sum()))
    # A term that the fit made small no longer shows, though it did at its base value.
    here, at_base = slopes_at(errors, cautious), slopes_at(errors, 0 * cautious)
    shows_more = np.linalg.norm(here, axis=0) >= np.linalg.norm(at_base, axis=0)
    moving = determined(np.where(shows_more, here, at_base), LEAST_EFFECT)
    spread = np.eye(len(TERMS))[:, moving]
    fitted = hardware(spread @ minimise(lambda x: misfit(spread @ x, _FREE), cautious[moving]))
    predicted = predict_ms(replace(deployment, hardware=fitted), batches)
    return EngineFit(fitted, residuals_by_kind(batches, predicted), [TERMS[i] for i in moving])


def beyond_peaks(hardware: Hardware) -> Floats:
    """Terms that look alike would otherwise be traded, one of them past what is possible."""
    shares = np.array(list(shares_of_peaks(hardware).values()))
    return np.array(np.log(shares / MOST_OF_A_PEAK).clip(0))


def predict_ms(deployment: Deployment, batches: Sequence[BatchTiming]) -> Floats:
    prefill, decode = CostModel(deployment, "prefill"), CostModel(deployment, "decode")
    engine = engine_in(deployment.hardware)
    http_ns = engine.host_factor * engine.http_ms * 1e6
    chunk_tokens = deployment.scenario.prefill.chunked_prefill_size

    def time_ns(batch: BatchTiming) -> float:
        # Under DP attention a server spreads the batch, and bench_one_batch gives it to each group.
        groups = deployment.layouts[batch.kind].dp_size
        size = -(-batch.batch_size // groups) if batch.clock == "client" else batch.batch_size
        new, cached = batch.new_tokens, batch.cached_tokens
        host_ns = decode.launch_ns(size, 0) if batch.clock == "step" else 0
        if batch.kind == "decode":
            return host_ns + decode.decode_ns(size, size * (cached + 1), size * groups)[0]
        if batch.clock != "client":
            return host_ns + prefill.prefill_ns([(cached, new)] * size, size * new * groups)
        budget = max(1, chunk_tokens // groups) if chunk_tokens > 0 else size * new
        passes = _in_chunks(size, cached, new, budget)
        return http_ns + sum(prefill.prefill_ns(each, tokens * groups) for each, tokens in passes)

    return np.array([time_ns(batch) / 1e6 for batch in batches])


def _in_chunks(
    size: int, cached: int, new: int, budget: int
) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """The passes in which a server takes these prompts, and the tokens of each."""
    for first in range(0, size * new, budget):
        at, end, chunks = first, min(first + budget, size * new), []
        while at < end:
            chunks.append((cached + at % new, min(new - at % new, end - at)))
            at += chunks[-1][1]
        yield chunks, end - first


def _starts(deployment: Deployment, batches: Sequence[BatchTiming]) -> Iterator[Floats]:
    """A floor that lies below every timing has no slope, so one start puts each floor in reach."""
    hosts = [0.0]
    if prefills := [batch.time_ms for batch in batches if batch.kind == "prefill"]:
        lone = BatchTiming("prefill", 1, engine_in(deployment.hardware).graph_tokens + 1, 0, 1)
        hosts.append(log(min(prefills) / predict_ms(deployment, [lone])[0]))
    for host, requests in product(hosts, _NARROW_BATCH_STARTS):
        start = np.zeros(len(TERMS))
        start[TERMS.index(HOST)], start[TERMS.index(NARROW_BATCHES)] = host, log(requests)
        yield start
