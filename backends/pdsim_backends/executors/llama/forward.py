"""From a batch to its output: plan on the host, run on the device, read the result back."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdsim.core.batch import Batch, Output, TokenDetails
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.executors import hidden_states
from pdsim_backends.executors.filler import filler_batch
from pdsim_backends.executors.llama.attention_metadata import (
    AttentionMetadata,
    AttentionMetadataBuilder,
    Sizes,
    round_up,
)
from pdsim_backends.executors.llama.graphs import Graphs, decode_graph_rows
from pdsim_backends.executors.llama.network import Network
from pdsim_backends.executors.llama.ops import TORCH_OPS
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import AllReduce, Enqueue, SymmetricPool

# cuBLAS works in tiles about this tall, and padding to them leaves few enough shapes to warm.
_GPU_TOKEN_MULTIPLE = 128
_GRAPH_TOKENS_AT_MOST = 1024  # beyond this, launching keeps ahead of the device
_GRAPH_PREFILL_ROWS = 8
_DECODE_PROGRAMS_PER_SM = 8
_WARM_TOKENS_AT_MOST = 16384


def token_multiple(device: torch.device) -> int:
    """To which a prefill is padded."""
    return _GPU_TOKEN_MULTIPLE if device.type == "cuda" else 1


class LlamaForward:
    def __init__(
        self,
        deployment: Deployment,
        place: Place,
        pool: KVPool,
        all_reduce: AllReduce,
        capturable: bool = False,
        symmetric_pool: SymmetricPool | None = None,
    ) -> None:
        self._deployment, self._place, self._pool = deployment, place, pool
        is_on_gpu = pool.device.type == "cuda"
        self._capturable = capturable
        ops, decode_splits = TORCH_OPS, 1
        if is_on_gpu:
            from pdsim_backends.executors.llama.fused_kernels import TRITON_OPS

            ops = TRITON_OPS
            processors = torch.cuda.get_device_properties(pool.device).multi_processor_count
            decode_splits = -(-processors * _DECODE_PROGRAMS_PER_SM // pool.shape.kv_heads)
        model, capacity = deployment.model, deployment.capacities[place.role]
        self._graph_rows = decode_graph_rows(capacity.max_running)
        rows = max(capacity.rows, capacity.max_running, self._graph_rows[-1])
        self._planner = AttentionMetadataBuilder(
            pool.shape, model.vocab_size, decode_splits, is_on_gpu
        )
        self._network = Network(model, place, pool, ops, all_reduce, rows, symmetric_pool)
        self._graphs: Graphs | None = None

    def warm_up(self) -> None:
        layout, planner = self._place.layout, self._planner
        if self._place.role == "prefill":
            self._warm_prefill()
            token_counts = range(
                _GPU_TOKEN_MULTIPLE, _GRAPH_TOKENS_AT_MOST + 1, _GPU_TOKEN_MULTIPLE
            )
            sizes = [planner.prefill_sizes(tokens, _GRAPH_PREFILL_ROWS) for tokens in token_counts]
        else:
            sizes = [planner.decode_sizes(rows) for rows in self._graph_rows]
        # Under DP attention the other groups' token counts shape a pass, so it has no graph.
        if layout.dp_size == layout.pp_size == 1 and (layout.tp_size == 1 or self._capturable):
            self._graphs = Graphs(self._network, sizes, self._pool.shape.slots)
        elif self._place.role == "decode":
            for rows in self._graph_rows:
                self._run_filler(1, rows)

    def _warm_prefill(self) -> None:
        prefill, step = self._deployment.scenario.prefill, _GPU_TOKEN_MULTIPLE
        largest = prefill.chunked_prefill_size
        if largest <= 0:
            largest = prefill.max_prefill_tokens
        largest = min(largest, self._pool.shape.slots, _WARM_TOKENS_AT_MOST)
        self._network.load_matrix_kernels(range(step, largest + step, step))
        torch.cuda.empty_cache()
        # The largest goes first: the allocator then carves the rest from its blocks.
        for tokens, rows in ((largest, 1), (largest // 8 or 1, 1), (1, 2), (1, 4), (1, 32)):
            self._run_filler(tokens, rows)

    def _run_filler(self, tokens: int, rows: int) -> None:
        shape = self._pool.shape
        width = self._deployment.model.hidden_size
        hidden = self._pool.kv.new_zeros(rows * tokens if self._place.pp_rank else 0, width)
        self.prepare(filler_batch(self._place, shape, tokens, hidden, rows))()

    def prepare(self, batch: Batch) -> Enqueue[Output]:
        tokens = sum([row.count for row in batch.rows])
        sizes = self._sizes(batch, tokens)
        packed = self._planner.pack(batch, sizes)
        hidden = hidden_states.take(batch.hidden) if self._place.pp_rank > 0 else None

        def enqueue() -> Callable[[], Output]:
            if self._graphs and self._graphs.fits(packed, sizes):
                result = self._graphs.replay(packed, sizes)
            else:
                device = self._pool.device
                plan = AttentionMetadata.over(packed.to(device, non_blocking=True), sizes)
                inputs = None if hidden is None else _padded(hidden, sizes.tokens)
                result = self._network.run(plan, inputs, batch.dp_tokens)
            if not self._place.is_last_stage:
                return lambda: Output([], [], hidden=hidden_states.hold(result[:tokens]))
            on_host = result[: len(batch.rows)].to("cpu", non_blocking=True)
            return lambda: self._output(batch, on_host)

        return enqueue

    def _sizes(self, batch: Batch, tokens: int) -> Sizes:
        is_decode, rows = batch.kind == "decode", len(batch.rows)
        if self._graphs and (sizes := self._graphs.sizes_for(is_decode, tokens, rows)):
            return sizes
        if is_decode:
            return self._planner.decode_sizes(rows)
        multiple = token_multiple(self._pool.device)
        return self._planner.prefill_sizes(round_up(max(tokens, 1), multiple), rows)

    def _output(self, batch: Batch, result: Tensor) -> Output:
        best = result.numpy()
        tokens, details = best[:, 0].astype(int), None
        if batch.kind == "prefill":
            details = [
                TokenDetails(logprobs[0], tuple(logprobs), tuple(top))
                for top, logprobs in zip(tokens.tolist(), best[:, 1].tolist(), strict=True)
            ]
        return Output(tokens[:, 0].tolist(), [row.rid for row in batch.rows if row.ends], details)


def _padded(hidden: Tensor, tokens: int) -> Tensor:
    if hidden.is_cuda:  # the stream that received it must not reuse its memory before this copy
        hidden.record_stream(torch.cuda.current_stream(hidden.device))
    return torch.nn.functional.pad(hidden, (0, 0, 0, tokens - len(hidden)))
