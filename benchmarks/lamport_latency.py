"""Microseconds per 8 KiB fp32 Lamport all-reduce, with ranks as streams of one GPU.

The target is for calls that loop inside one launch. Exits with 1 if an H100 misses it.
"""

import struct
import sys
import time
from functools import partial
from statistics import median

from pdsim_backends.lamport.driver import Gpu
from pdsim_backends.lamport.streams import StreamRanks

from pdsim.scenario.allreduce import AllReduceScenario

SIZE_BYTES = 8192
PACKETS = SIZE_BYTES // 16
THREADS = 64
TARGETS_US = {2: 1.3, 4: 2.0, 8: 3.1}
LOOPED_CALLS = 100_000
GRAPH_CALLS = 250
GRAPH_REPLAYS = 40
ROUNDS = 5


class Bench:
    def __init__(self, gpu: Gpu, count: int, threads: int = THREADS) -> None:
        self.gpu = gpu
        self.ranks = StreamRanks(gpu, AllReduceScenario(ranks=count, dtype="fp32"), PACKETS)
        self.grid = PACKETS // threads, threads
        self.addresses = [
            (gpu.allocate(SIZE_BYTES), gpu.allocate(SIZE_BYTES)) for _ in range(count)
        ]
        for rank, (source, _) in enumerate(self.addresses):
            gpu.upload(source, floats(scale=rank + 1))
        self.expected = floats(scale=count * (count + 1) // 2)

    def launch(self, rank: int, kernel: str, times: int = 1) -> None:
        endpoint, stream = self.ranks.endpoints[rank], self.ranks.streams[rank]
        endpoint.arguments.repeats = LOOPED_CALLS
        for _ in range(times):
            endpoint.launch(kernel, stream, self.addresses[rank], SIZE_BYTES, self.grid)

    def looped_us(self) -> float:
        launches = [partial(self.launch, r, "one_shot_looped") for r in range(len(self.addresses))]
        return self.measure_us(launches, LOOPED_CALLS)

    def graph_us(self, kernel: str) -> float:
        replays = [
            partial(
                self.gpu.capture(stream, partial(self.launch, rank, kernel, GRAPH_CALLS)), stream
            )
            for rank, stream in enumerate(self.ranks.streams)
        ]
        return self.measure_us(replays * GRAPH_REPLAYS, GRAPH_CALLS * GRAPH_REPLAYS)

    def measure_us(self, launches: list, calls: int) -> float:
        """Host wall time, launches and the final sync included; the median after one warm-up."""
        seconds = []
        for _ in range(1 + ROUNDS):
            for _, output in self.addresses:
                self.gpu.upload(output, bytes(SIZE_BYTES))
            started_s = time.perf_counter()
            for launch in launches:
                launch()
            self.ranks.finish()
            seconds.append(time.perf_counter() - started_s)
            for _, output in self.addresses:
                assert self.gpu.download(output, SIZE_BYTES) == self.expected
        return median(seconds[1:]) / calls * 1e6


def floats(scale: int) -> bytes:
    count = SIZE_BYTES // 4
    return struct.pack(f"<{count}f", *(scale * (index + 1) for index in range(count)))


def main() -> int:
    missed = False
    print("| Ranks | Looped one-shot | Target | One-shot in a graph | Two-shot in a graph |")
    print("|---|---|---|---|---|")
    for count, target_us in TARGETS_US.items():
        with Gpu() as gpu:
            bench, name = Bench(gpu, count), gpu.name
            looped_us = bench.looped_us()
            graphs = " | ".join(f"{bench.graph_us(k):.2f}" for k in ("one_shot", "two_shot"))
        print(f"| {count} | {looped_us:.2f} | {target_us} | {graphs} |")
        missed |= looped_us > target_us and "H100" in name
    print(f"\nMicroseconds per call on {name}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
