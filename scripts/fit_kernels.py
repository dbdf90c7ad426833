"""Fits the bundled profiles' kernel figures to the tables of NVIDIA's AIConfigurator (Apache-2.0).

    python scripts/fit_kernels.py SITE_PACKAGES/aisimulate_core/systems/data

It needs pandas, pyarrow and SciPy, which the environment of `make bench` has. Each figure is
fitted to SGLang's, vLLM's and TensorRT-LLM's kernels apart, and the median of those is printed.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

# Bytes a microsecond, and BF16 FLOP a microsecond.
PEAKS = {
    "h100_sxm": (3350e3, 989e6),
    "h200_sxm": (4800e3, 989e6),
    "b200_sxm": (7700e3, 2250e6),
    "gb200": (8000e3, 2500e6),
}
VERSIONS = {"sglang": "0.5.14", "trtllm": "1.3.0rc20", "vllm": "0.24.0"}
# Bytes a weight, and the format's peak over BF16's.
FORMATS = {"bfloat16": (2, 1), "fp8": (1, 2), "fp8_block": (1, 2), "nvfp4": (0.5625, 4)}
KV_BYTES = {"bfloat16": 2, "fp8": 1}


def tables(folder: Path, kind: str, name: str, query: str) -> Iterator[pd.DataFrame]:
    for engine, version in VERSIONS.items():
        if (file := folder / kind / engine / version / f"{name}_perf.parquet").exists():
            table = pd.read_parquet(file).query(query)
            if "backend" in table:
                table = table[~table.backend.astype(str).str.contains("eager")]
            yield table


def fit(found: Iterator[pd.DataFrame], terms: Callable[[pd.DataFrame], list[pd.Series]]) -> str:
    """A latency, plus the root of the summed squares of the terms, each over its own share."""
    fits = []
    for table in filter(len, found):
        ideal = np.array(terms(table), dtype=float)

        def errors(values: np.ndarray, ideal: np.ndarray = ideal, table: pd.DataFrame = table):
            predicted = values[0] + np.linalg.norm(ideal / values[1:, None], axis=0)
            return np.log(predicted / (table.latency.to_numpy() * 1e3))

        best = least_squares(errors, [5, *[0.5] * len(ideal)], bounds=(0, np.inf))
        fits.append([*best.x, np.median(np.abs(best.fun))])
    if not fits:
        return "no table"
    latency_us, *shares, error = np.median(fits, axis=0)
    return f"{latency_us:.1f} us, {' and '.join(f'{x:.3g}' for x in shares)}; off by {error:.0%}"


def figures(folder: Path, memory: float, flops: float) -> Iterator[tuple[str, str]]:
    shapes = "1024 <= n <= 65536 and 1024 <= k <= 32768 and m in [1, 8, 64, 256, 1024, 4096, 16384]"
    for name, (size, speed) in FORMATS.items():
        found = tables(folder, "gemm", "gemm", f"gemm_dtype == '{name}' and {shapes}")
        yield (
            f"{name} GEMM (memory, compute)",
            fit(
                found,
                lambda t, size=size, speed=speed: [
                    t.n * 1.0 * t.k * size / memory,
                    2.0 * t.m * t.n * t.k / flops / speed,
                ],
            ),
        )
    plain = "window_size == 0 and head_dim == 128 and num_heads >= 8 and num_key_value_heads <= 8"
    found = tables(folder, "attention", "context_attention", f"{plain} and isl >= 1000")
    yield (
        "prefill attention",
        fit(found, lambda t: [256.0 * t.batch_size * t.isl * t.isl * t.num_heads / flops]),
    )
    for name, size in KV_BYTES.items():
        chosen = f"kv_cache_dtype == '{name}' and step >= 500"
        found = tables(folder, "attention", "generation_attention", f"{plain} and {chosen}")
        yield (
            f"decode attention, {name} KV",
            fit(
                found,
                lambda t, size=size: [
                    256.0 * size * t.batch_size * t.step * t.num_key_value_heads / memory
                ],
            ),
        )
        # SGLang's Hopper table for FP8 is of a fallback, ten times slower than what it serves with.
        chosen += " and num_heads == 128" + " and framework != 'SGLang'" * (size == 1)
        found = tables(folder, "mla", "generation_mla", chosen)
        yield (
            f"latent attention over 128 heads, {name} KV",
            fit(found, lambda t: [2176.0 * t.batch_size * t.step * t.num_heads / flops]),
        )
    for ranks in (2, 4, 8, 16):
        sized = f"num_gpus == {ranks} and 4096 <= message_size <= "
        found = tables(folder, "comm", "custom_allreduce", f"{sized} 2**23")
        yield f"engines' all-reduce on {ranks} (GB/s)", fit(found, lambda t: [t.message_size / 500])
        table = pd.read_parquet(folder / "comm/nccl/2.29.2/nccl_perf.parquet")
        table = table.query(f"op_name == 'all_reduce' and nccl_dtype == 'half' and {sized} 2**28")
        yield f"NCCL on {ranks} (GB/s)", fit(iter([table]), lambda t: [t.message_size / 500])


if __name__ == "__main__":
    for gpu, peaks in PEAKS.items():
        for what, figure in figures(Path(sys.argv[1], gpu), *peaks):
            print(f"{gpu}: {what}: {figure}")
