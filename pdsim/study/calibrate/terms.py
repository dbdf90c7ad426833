"""The terms of a profile that an engine's timings may move, each by a factor."""

from collections.abc import Mapping

from msgspec.structs import replace

from pdsim.scenario.engines import ENGINES, Engine
from pdsim.scenario.hardware import Efficiency, Hardware

# Where timings cannot tell two apart, the earlier one takes the effect.
MATMUL, WEIGHTS, KV, ATTENTION, HOST, HTTP, NARROW_BATCHES, REQUESTS, SMALL_KERNELS = TERMS = (
    "matrix products",
    "reading weights",
    "reading KV",
    "prefill attention",
    "the host's speed",
    "HTTP",
    "attention in small batches",
    "time for each request",
    "small kernels",
)


def engine_in(hardware: Hardware) -> Engine:
    assert hardware.engine
    return hardware.engines.get(hardware.engine, ENGINES[hardware.engine])


def scaled(base: Hardware, factors: Mapping[str, float]) -> Hardware:
    """A factor above 1 makes that term slower."""
    by = dict.fromkeys(TERMS, 1.0) | dict(factors)
    shares, engine, overhead, tiles = base.efficiency, engine_in(base), base.overhead, base.tiles
    engine = replace(
        engine,
        kernel_factor=engine.kernel_factor * by[SMALL_KERNELS],
        request_us=engine.request_us * by[REQUESTS],
        host_factor=engine.host_factor * by[HOST],
        http_ms=engine.http_ms * by[HTTP],
    )
    assert base.engine
    return replace(
        base,
        efficiency=Efficiency(
            shares.matmul / by[MATMUL],
            shares.attention / by[ATTENTION],
            shares.memory / by[WEIGHTS],
            (shares.kv_memory or shares.memory) / by[KV],
        ),
        overhead=replace(overhead, layer_us=overhead.layer_us * by[SMALL_KERNELS]),
        engines={base.engine: engine},
        tiles=replace(tiles, decode_requests=(tiles.decode_requests or 1) * by[NARROW_BATCHES]),
    )


def shares_of_peaks(hardware: Hardware) -> dict[str, float]:
    shares, engine = hardware.efficiency, engine_in(hardware) if hardware.engine else Engine()
    compute, memory = (engine.compute_share, engine.memory_share) if hardware.engine else (1, 1)
    return {
        MATMUL: shares.matmul * compute,
        ATTENTION: shares.attention * compute,
        WEIGHTS: shares.memory * memory,
        KV: (shares.kv_memory or shares.memory) * memory,
    }
