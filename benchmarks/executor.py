"""The Llama executor on one GPU, against its targets for an H100: python benchmarks/executor.py"""

import statistics
import sys

import torch
from pdsim_backends.calibration.batches import (
    decode_batch,
    fill_with_noise,
    period_ms,
    prefill_batch,
    time_ms,
)
from pdsim_backends.executors.factory import open_executor
from pdsim_backends.executors.pool import KVPool, PoolShape

from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve

CASES = (
    ("Prefill of 1,024 tokens", prefill_batch([(0, 1024)], page_size=1), 32),
    ("Decode step of 32 requests at 1,024 context", decode_batch(32, 1024, page_size=1), 9),
)
WARM_UPS, REPEATS = 5, 40


def main() -> int:
    side = {"max_total_tokens": 65536, "max_running_requests": 32}
    deployment = resolve(load_scenario({"model": "llama-3.1-8b", "prefill": side, "decode": side}))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Milliseconds | Target | Launch to result, median | Range | Back to back |")
    print("|---|---|---|---|---|")
    misses = 0
    for (name, batch, target_ms), place in zip(CASES, deployment.places, strict=True):
        pool = KVPool.allocate(PoolShape.of(deployment, place), torch.device("cuda"))
        fill_with_noise(pool)
        executor = open_executor(deployment, place, pool, all_reduce=lambda tensor: tensor)
        times = [time_ms(executor, batch) for _ in range(WARM_UPS + REPEATS)][WARM_UPS:]
        overlapped_ms = period_ms(executor, batch, REPEATS)
        executor.close()
        median_ms = statistics.median(times)
        misses += median_ms > target_ms
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {target_ms} | {median_ms:.2f} | {spread} | {overlapped_ms:.2f} |")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
