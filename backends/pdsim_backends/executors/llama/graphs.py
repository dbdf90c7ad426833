"""CUDA graphs for small batches, whose few hundred kernels take longer to launch than to run."""

import bisect

import torch
from torch import Tensor

from pdsim_backends.executors.llama.attention_metadata import (
    NO_SLOT,
    AttentionMetadata,
    Sizes,
    header_length,
)
from pdsim_backends.executors.llama.network import Network
from pdsim_backends.executors.stream import stream_for

_DECODE_ROWS = (1, 2, 4, *range(8, 128, 8), *range(128, 257, 16), *range(288, 513, 32))


def decode_graph_rows(max_rows: int) -> tuple[int, ...]:
    return _DECODE_ROWS[: bisect.bisect_left(_DECODE_ROWS, max_rows) + 1]


class Graphs:
    """One for each of `sizes`, which rise. They share an input buffer and a memory pool."""

    def __init__(self, network: Network, sizes: list[Sizes], slots: int) -> None:
        self._sizes = sizes
        self._tokens = [each.tokens for each in sizes]
        self._packed = torch.zeros(header_length(sizes[-1]) + slots, dtype=torch.int32).cuda()
        self._graphs: dict[Sizes, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        stream = stream_for("capture", self._packed.device)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for each in reversed(sizes):
                plan = AttentionMetadata.over(self._packed.zero_(), each)
                plan.write_slots.fill_(NO_SLOT)
                network.run(plan)  # whatever is set up on first use cannot be recorded
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                # A transport's threads may be using the device meanwhile.
                graph.capture_begin(memory, capture_error_mode="thread_local")
                output = network.run(plan)
                graph.capture_end()
                graph.replay()  # the first replay uploads it
                stream.synchronize()  # loading a kernel beside a spinning all-reduce can hang
                self._graphs[each] = graph, output
        torch.cuda.synchronize()

    def sizes_for(self, is_decode: bool, tokens: int, rows: int) -> Sizes | None:
        """What to pad a batch to, if some graph can run it."""
        index = bisect.bisect_left(self._tokens, tokens)
        if index == len(self._sizes):
            return None
        sizes = self._sizes[index]
        return sizes if sizes.is_decode == is_decode and rows <= sizes.rows else None

    def fits(self, packed: Tensor, sizes: Sizes) -> bool:
        """Rows that share a prefix can have more context between them than the pool has slots."""
        return sizes in self._graphs and len(packed) <= len(self._packed)

    def replay(self, packed: Tensor, sizes: Sizes) -> Tensor:
        """The next replay overwrites the result."""
        graph, output = self._graphs[sizes]
        self._packed[: len(packed)].copy_(packed, non_blocking=True)
        graph.replay()
        return output
