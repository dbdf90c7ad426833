"""Microseconds per all-reduce of one token: FlashInfer's fusion one-shot kernel, and pdsim's.

Both take 4,096 bf16 elements from a CUDA graph, with ranks as streams of one GPU, in alternating
rounds and in the grid that their own launchers pick. The argument is a FlashInfer include tree; the
default is the installed wheel's. Exits with 1 if pdsim's is the slower, with or without PDL.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from statistics import median

from pdsim_backends.flashinfer.ranks import FlashInferRanks
from pdsim_backends.lamport.driver import Gpu
from pdsim_backends.lamport.streams import StreamRanks

from pdsim.protocols.flashinfer.families import family_of
from pdsim.protocols.flashinfer.sums import Sums
from pdsim.scenario.allreduce import AllReduceScenario

PACKETS = 512
SIZE_BYTES = 16 * PACKETS
CLUSTER_SIZE = 4  # what FlashInfer's launcher picks for this size: 4 blocks of 128 threads
GRAPH_CALLS = 250
GRAPH_REPLAYS = 20
ROUNDS = 3
WORKSPACES = 7  # the same kernel's time differs by several percent from one to the next
TIMEOUT_S = 10


class Contender:
    def __init__(self, gpu: Gpu, streams: list[int], launch: Callable[..., None]) -> None:
        self.gpu, self.streams = gpu, streams
        self.sums = Sums(AllReduceScenario(ranks=len(streams)))
        self.outputs = [gpu.allocate(SIZE_BYTES) for _ in streams]
        inputs = [gpu.holding(self.sums.input(rank, 0, PACKETS)) for rank in range(len(streams))]

        def calls(rank: int) -> None:
            for _ in range(GRAPH_CALLS):
                launch(rank, inputs[rank], self.outputs[rank])

        self.graphs = [gpu.capture(s, partial(calls, rank)) for rank, s in enumerate(streams)]
        self.times_us: list[float] = []

    def time_a_round(self) -> None:
        started_s = time.perf_counter()
        for _ in range(GRAPH_REPLAYS):
            for replay, stream in zip(self.graphs, self.streams, strict=True):
                replay(stream)
        if not self.gpu.drains(self.streams, TIMEOUT_S):
            self.gpu.abandon()
            sys.exit("a kernel hangs")
        self.times_us.append((time.perf_counter() - started_s) * 1e6 / GRAPH_CALLS / GRAPH_REPLAYS)

    def median_us(self) -> float:
        """Leaves out the first round, and checks the last one's sums."""
        for output in self.outputs:
            data = self.gpu.download(output, SIZE_BYTES)
            assert not any(self.sums.error(0, p, data[16 * p :][:16]) for p in range(PACKETS))
        return median(self.times_us[1:])


def theirs(gpu: Gpu, streams: list[int], **keys: object) -> Contender:
    shape = {"calls": (1,), "token_packets": PACKETS, "cluster_size": CLUSTER_SIZE}
    family = family_of(AllReduceScenario(ranks=len(streams), **shape, **keys))
    ranks = FlashInferRanks(gpu, family, guarded=False, streams=streams)
    ranks.as_allocated()
    for rank in range(len(streams)):
        ranks.initialise(rank, "fill")
    gpu.synchronize()
    return Contender(gpu, streams, partial(ranks.launch, family.calls[0]))


def ours(gpu: Gpu, ranks: StreamRanks, pdl: bool) -> Contender:
    def launch(rank: int, source: int, output: int) -> None:
        stream, endpoint = ranks.streams[rank], ranks.endpoints[rank]
        endpoint.launch("one_shot", stream, (source, output), SIZE_BYTES, pdl=pdl)

    return Contender(gpu, ranks.streams, launch)


def on_new_workspaces(gpu: Gpu, count: int, tree: str) -> list[float]:
    own = StreamRanks(gpu, AllReduceScenario(ranks=count), PACKETS)
    flashinfer = partial(theirs, gpu, own.streams, kernels=tree)
    contenders = [
        flashinfer(),
        ours(gpu, own, pdl=False),
        flashinfer(pdl=True),
        flashinfer(pdl=True, trigger_completion_at_end=False),
        ours(gpu, own, pdl=True),
    ]
    for contender in contenders * (1 + ROUNDS):
        contender.time_a_round()
    own.finish()
    return [each.median_us() for each in contenders]


def main(tree: str) -> int:
    is_slower = False
    print("| Ranks | FlashInfer | pdsim | FlashInfer, PDL | With its early trigger | pdsim, PDL |")
    print("|---|---|---|---|---|---|")
    with Gpu() as gpu:
        for count in 2, 4, 8:
            rows = [on_new_workspaces(gpu, count, tree) for _ in range(WORKSPACES)]
            columns = list(zip(*rows, strict=True))
            cells = (f"{median(us):.2f} ({min(us):.2f} to {max(us):.2f})" for us in columns)
            print(f"| {count} | {' | '.join(cells)} |", flush=True)
            times_us = list(map(median, columns))
            is_slower |= times_us[1] > times_us[0] or times_us[4] > min(times_us[2:4])
        print(f"\nMicroseconds per call on {gpu.name}: the median and range of {WORKSPACES}.")
    return int(is_slower)


if __name__ == "__main__":
    given = sys.argv[1:] or [distribution("flashinfer-python").locate_file("flashinfer")]
    sys.exit(main(str(given[0])))
