"""CUDA graphs for decode, whose few hundred small kernels take longer to launch than to run."""

import bisect
from dataclasses import dataclass

import torch
from torch import Tensor

from pdsim_backends.executors.llama.network import Network
from pdsim_backends.executors.llama.plan import NO_SLOT, Plan, Sizes, header_length

_BATCH_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 257, 16), *range(288, 513, 32))


def graph_batch_sizes(max_rows: int) -> tuple[int, ...]:
    return _BATCH_SIZES[: bisect.bisect_left(_BATCH_SIZES, max_rows) + 1]


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    output: Tensor


class DecodeGraphs:
    """All read the same input buffers and share one memory pool, since one runs at a time."""

    def __init__(self, network: Network, sizes: list[Sizes], slots: int) -> None:
        self._rows = [each.rows for each in sizes]
        self._packed = torch.zeros(header_length(sizes[-1]) + slots, dtype=torch.int32).cuda()
        self._graphs: dict[Sizes, _Graph] = {}
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for each in reversed(sizes):
                plan = Plan.over(self._packed.zero_(), each)
                plan.write_slots.fill_(NO_SLOT)
                network.run(plan)  # whatever is set up on first use cannot be recorded
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                # A transport's threads may be using the device meanwhile.
                graph.capture_begin(memory, capture_error_mode="thread_local")
                output = network.run(plan)
                graph.capture_end()
                graph.replay()  # the first replay uploads it
                self._graphs[each] = _Graph(graph, output)
        torch.cuda.synchronize()

    def padded_rows(self, rows: int) -> int:
        index = bisect.bisect_left(self._rows, rows)
        return self._rows[index] if index < len(self._rows) else rows

    def fits(self, packed: Tensor, sizes: Sizes) -> bool:
        return sizes in self._graphs and len(packed) <= len(self._packed)

    def replay(self, packed: Tensor, sizes: Sizes) -> Tensor:
        """The next replay overwrites the result."""
        self._packed[: len(packed)].copy_(packed, non_blocking=True)
        self._graphs[sizes].graph.replay()
        return self._graphs[sizes].output
