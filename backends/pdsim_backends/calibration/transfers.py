"""Times control messages and KV writes from prefill to decode."""

import asyncio
import statistics
import time

from msgspec.structs import replace

from pdsim.core.messages import HeadSlice
from pdsim.core.pages import pages_for
from pdsim.core.ports import KVWrite
from pdsim.core.timings import TransportTimings, WriteTiming
from pdsim_backends.calibration.batches import prefill_batch
from pdsim_backends.calibration.bench import Bench, Span

_ROUND_TRIPS = 50
_REST_S = 0.002  # a message usually finds its reader asleep
_UNDISTURBED_S = 0.015  # between writes, for a decode step or two to compare with
_WRITES = ((16, 1), (256, 1), (256, 4), (1024, 1), (1024, 4), (1024, 16), (4096, 1), (4096, 4))
_REPEATS = 5


async def answer_transfers(bench: Bench) -> list[Span]:
    """Decode's half of `time_transfers`. On a shared card, it gives the steps that it ran."""
    for _ in range(_ROUND_TRIPS):
        await bench.hear()
        bench.tell()
    return await bench.keep_decoding()


async def time_transfers(bench: Bench, budget_s: float) -> tuple[TransportTimings, list[Span]]:
    trips_s = []
    for _ in range(_ROUND_TRIPS):
        await asyncio.sleep(_REST_S)
        began_s = time.perf_counter()
        await bench.meet()
        trips_s.append(time.perf_counter() - began_s)
    message_us, writes = statistics.median(trips_s) / 2 * 1e6, _writes(bench)
    # The first of these also opens the connection.
    alone = [await _write(bench, write) for write in writes[:1] * _REPEATS]
    alone_ms = statistics.median(end - began for began, end in alone) * 1e3 if alone else None
    async with bench.beside_decode():
        timings, spans = await _time_writes(bench, writes, budget_s)
    return TransportTimings(message_us, timings, alone_ms if bench.turns else None), spans


def with_card_time(
    timings: TransportTimings, write_spans: list[Span], steps: list[Span]
) -> TransportTimings:
    """How much longer than usual were the decode steps that each write met."""
    met = [
        [step for step in steps if step[0] < end and began < step[1]] for began, end in write_spans
    ]
    undisturbed = set(steps).difference(*met)
    if not undisturbed:
        return timings
    usual_s = statistics.median(end - began for began, end in undisturbed)
    writes = [
        replace(write, card_ms=1e3 * sum(end - began - usual_s for began, end in its_steps))
        for write, its_steps in zip(timings.writes, met, strict=True)
    ]
    return replace(timings, writes=writes)


def _writes(bench: Bench) -> list[KVWrite]:
    shape = bench.pool.shape
    room = min(capacity.pages for capacity in bench.deployment.capacities.values())
    writes = []
    for tokens, runs in _WRITES:
        each = pages_for(tokens // runs, shape.page_size)
        if runs * (each + 1) - 1 <= room:
            target = tuple((run * (each + 1), each) for run in range(runs))
            writes.append(KVWrite(0, ((0, runs * each),), target, HeadSlice(0, 0, shape.kv_heads)))
    return writes


async def _time_writes(
    bench: Bench, writes: list[KVWrite], budget_s: float
) -> tuple[list[WriteTiming], list[Span]]:
    shape = bench.pool.shape
    timings: list[WriteTiming] = []
    spans = []
    deadline_s = time.monotonic() + budget_s
    for write in writes * _REPEATS:
        if not await bench.agree(len(timings) < 4 or time.monotonic() < deadline_s):
            break
        size_bytes = write.source[0][1] * shape.page_size * shape.token_bytes
        pieces = len(write.target) * shape.layers * shape.buffers
        began_s, ended_s = await _write(bench, write)
        timings.append(WriteTiming(size_bytes, pieces, (ended_s - began_s) * 1e3))
        spans.append((began_s, ended_s))
    return timings, spans


async def _write(bench: Bench, write: KVWrite) -> Span:
    """As the engine does it: straight after a pass, with the metadata going first."""
    transport = bench.ports.transport
    if bench.turns:
        await asyncio.sleep(_UNDISTURBED_S)
        await bench.time_one(prefill_batch([(0, 1)], bench.page_size))
    began_s = time.perf_counter()
    transport.store_metadata(0, None)
    metadata = transport.write_metadata(bench.peer, 0, 0, 0)
    if not (await transport.write_kv(bench.peer, write) and await metadata):
        raise ConnectionError("a write to decode failed")
    return began_s, time.perf_counter()
