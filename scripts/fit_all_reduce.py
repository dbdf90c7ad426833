"""Fits a profile's `all_reduce` block to NCCL timings in the format of Vidur's profiler.

    python scripts/fit_all_reduce.py h100_dgx_all_reduce.csv

The bundled H100 figures come from data/profiling/network/h100_dgx/all_reduce.csv of
https://github.com/microsoft/vidur at 7d47513 (MIT licence).
"""

import csv
import sys
from collections import defaultdict

import numpy as np


def fit(size_bytes: np.ndarray, time_ns: np.ndarray) -> tuple[float, float]:
    """Latency and time per byte, by least absolute error: small calls have wild outliers."""
    weights = np.ones_like(time_ns)
    for _ in range(100):
        slope, latency = np.polyfit(size_bytes, time_ns, 1, w=weights)
        weights = np.maximum(abs(latency + slope * size_bytes - time_ns), 1) ** -0.5
    return latency, slope


def main(path: str) -> None:
    samples = defaultdict(list)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            if row["num_workers"] == row["devices_per_node"]:
                time_ns = float(row["time_stats.all_reduce.median"]) * 1e6
                samples[int(row["num_workers"])].append((float(row["size"]), time_ns))
    print("all_reduce:")
    for ranks, points in sorted(samples.items()):
        size_bytes, time_ns = np.array(points).T
        latency, slope = fit(size_bytes, time_ns)
        errors = abs((latency + slope * size_bytes) / time_ns - 1)
        print(
            f"- {{ranks: {ranks}, latency_us: {latency / 1e3:.1f}, gb_per_s: {1 / slope:.0f}}}"
            f"  # {len(points)} sizes; error: median {np.median(errors):.1%},"
            f" 90th percentile {np.quantile(errors, 0.9):.0%}"
        )


if __name__ == "__main__":
    main(sys.argv[1])
