"""Times forward passes over a fixed grid of shapes, for as long as the budget lasts."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator

from pdsim.core.pages import pages_for
from pdsim.core.timings import BatchTiming
from pdsim_backends.calibration.batches import decode_batch, period_ms, prefill_batch
from pdsim_backends.calibration.bench import Bench

Shape = tuple[int, int, int]  # requests, and each one's new and cached tokens

_PREFILL_SHAPES: list[Shape] = [
    *((1, new, 0) for new in (*range(128, 2049, 128), 3072, 4096, 6144, 8192)),
    *((1, new, 2048) for new in (128, 256, 512, 1024, 2048)),
    *((1, new, 8192) for new in (128, 512, 2048)),
    (1, 1024, 16384),
    *((4, 256, 0), (4, 1024, 0), (8, 64, 0), (16, 128, 0), (4, 256, 2048)),
]
_DECODE_SHAPES: list[Shape] = [
    (batch_size, 1, context - 1)
    for batch_size in (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 256)
    for context in (128, 512, 1024, 4096)
]
_PREFILL_PASSES, _DECODE_PASSES = 3, 2
_QUEUED_STEPS = 3
_COPY_TOKENS = 1024


async def time_prefills(bench: Bench, budget_s: float) -> list[BatchTiming]:
    """`time_ms` still holds the gap that `time_decodes` measures."""
    timings = []
    await bench.time_one(prefill_batch([(0, 1)], bench.page_size))
    async for size, new, cached in _passes(bench, _PREFILL_SHAPES, _PREFILL_PASSES, budget_s):
        batch = prefill_batch([(cached, new)] * size, bench.page_size)
        held_ms, host_ms = await bench.time_one(batch)
        timings.append(BatchTiming("prefill", size, new, cached, held_ms, host_ms))
        # A GPU that never rests meets its power limit. `fit_throttle` counts on this rest.
        await asyncio.sleep(held_ms / 1e3)
    return timings


async def time_decodes(bench: Bench, budget_s: float) -> tuple[list[BatchTiming], float]:
    """Also the milliseconds by which a lone pass holds the card longer than a queued one."""
    timings, gaps_ms = [], []
    await bench.time_one(decode_batch(1, 1, bench.page_size))
    bench.watch.turns = None  # prefill is idle
    async for size, _, cached in _passes(bench, _DECODE_SHAPES, _DECODE_PASSES, budget_s):
        batch = decode_batch(size, cached + 1, bench.page_size)
        queued_ms = period_ms(bench.executor, batch, _QUEUED_STEPS)
        held_ms, host_ms = await bench.time_one(batch)
        timings.append(BatchTiming("decode", size, 1, cached, queued_ms, host_ms))
        gaps_ms.append(held_ms - queued_ms)
    bench.watch.turns = bench.turns
    return timings, max(0, statistics.median(gaps_ms or [0]))


async def time_host_copy(bench: Bench) -> float:
    """GB/s, out and back."""
    shape = bench.pool.shape
    tokens = min(_COPY_TOKENS, shape.slots)
    pages, rates = ((0, pages_for(tokens, shape.page_size)),), []
    for _ in range(5):
        began_s = time.perf_counter()
        copy = await asyncio.wrap_future(bench.executor.offload(pages, tokens))
        await asyncio.wrap_future(bench.executor.restore(copy, pages))
        rates.append(2 * tokens * shape.token_bytes / (time.perf_counter() - began_s) / 1e9)
    return statistics.median(rates)


async def _passes(
    bench: Bench, shapes: list[Shape], passes: int, budget_s: float
) -> AsyncIterator[Shape]:
    """The first pass goes from cheap to dear, for half the budget at most. The rest repeat what
    it reached in a shuffled order, so that drift in the clocks does not pass for an effect."""
    pool, context_length = bench.pool.shape, bench.deployment.model.context_length
    fitting = [
        (size, new, cached)
        for size, new, cached in shapes
        if size * pages_for(new + cached, pool.page_size) <= pool.pages
        and new + cached <= context_length
    ]
    fitting.sort(key=lambda shape: shape[0] * (shape[1] + shape[2] / 16))
    began_s, order = time.monotonic(), random.Random(bench.deployment.scenario.seed)
    reached: list[Shape] = []
    for shape in fitting:
        if not await bench.agree(not reached or time.monotonic() < began_s + budget_s / 2):
            break
        reached.append(shape)
        yield shape
    for _ in range(passes - 1):
        for shape in order.sample(reached, len(reached)):
            if not await bench.agree(time.monotonic() < began_s + budget_s):
                return
            yield shape
