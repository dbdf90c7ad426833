"""From a batch to its output: plan on the host, run on the device, read the result back."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdsim.batch import Batch, Output, TokenDetails
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.executors.filler import filler_batch
from pdsim_backends.executors.llama.graphs import DecodeGraphs, graph_batch_sizes
from pdsim_backends.executors.llama.network import Network
from pdsim_backends.executors.llama.ops import TORCH_OPS, Ops
from pdsim_backends.executors.llama.plan import Plan, Planner, round_up
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import AllReduce, Enqueue

# cuBLAS works in tiles at least this tall, and padding to them leaves few enough shapes to warm.
GPU_TOKEN_MULTIPLE = 64
_DECODE_PROGRAMS_PER_SM = 8
_CPU_DECODE_SPLITS = 4
_WARM_TOKENS_AT_MOST = 16384


class LlamaForward:
    def __init__(
        self,
        deployment: Deployment,
        place: Place,
        pool: KVPool,
        all_reduce: AllReduce,
        capturable: bool = False,
        ops: Ops | None = None,
    ) -> None:
        self._deployment, self._place, self._pool = deployment, place, pool
        self._is_on_gpu = pool.device.type == "cuda"
        self._capturable = capturable
        decode_splits = _CPU_DECODE_SPLITS
        if self._is_on_gpu:
            from pdsim_backends.executors.llama.fused_kernels import TRITON_OPS

            ops = ops or TRITON_OPS
            processors = torch.cuda.get_device_properties(pool.device).multi_processor_count
            decode_splits = -(-processors * _DECODE_PROGRAMS_PER_SM // pool.shape.kv_heads)
        model, capacity = deployment.model, deployment.capacities[place.role]
        self._graph_rows = graph_batch_sizes(capacity.max_running)
        rows = max(capacity.rows, capacity.max_running, self._graph_rows[-1])
        self._planner = Planner(pool.shape, model.vocab_size, decode_splits, self._is_on_gpu)
        self._network = Network(model, place, pool, ops or TORCH_OPS, all_reduce, rows)
        self._graphs: DecodeGraphs | None = None

    def warm_up(self) -> None:
        layout, shape = self._place.layout, self._pool.shape
        if self._place.role == "prefill":
            self._warm_prefill()
        # Under DP attention the other groups' token counts shape a step, so it has no graph.
        elif layout.dp_size == 1 and (layout.tp_size == 1 or self._capturable):
            sizes = [self._planner.decode_sizes(rows) for rows in self._graph_rows]
            self._graphs = DecodeGraphs(self._network, sizes, shape.slots)
        else:
            for rows in self._graph_rows:
                self._run_filler(1, rows)

    def _warm_prefill(self) -> None:
        prefill, step = self._deployment.scenario.prefill, GPU_TOKEN_MULTIPLE
        largest = prefill.chunked_prefill_size
        if largest <= 0:
            largest = prefill.max_prefill_tokens
        largest = min(largest, self._pool.shape.slots, _WARM_TOKENS_AT_MOST)
        self._network.load_matrix_kernels(range(step, largest + step, step))
        # The largest goes first: the allocator then carves the rest from its blocks.
        for tokens, rows in ((largest, 1), (largest // 8 or 1, 1), (1, 2), (1, 4), (1, 32)):
            self._run_filler(tokens, rows)

    def _run_filler(self, tokens: int, rows: int) -> None:
        shape = self._pool.shape
        hidden_bytes = tokens * self._deployment.model.hidden_size * shape.dtype.itemsize
        self.prepare(filler_batch(self._place, shape, tokens, hidden_bytes, rows))()

    def prepare(self, batch: Batch) -> Enqueue[Output]:
        tokens = sum([row.count for row in batch.rows])
        packed, sizes = self._planner.pack(batch, self._padded(batch, tokens))
        hidden = self._received(batch, sizes.tokens) if self._place.pp_rank > 0 else None

        def enqueue() -> Callable[[], Output]:
            if self._graphs and self._graphs.fits(packed, sizes):
                result = self._graphs.replay(packed, sizes)
            else:
                device = self._pool.device
                plan = Plan.over(packed.to(device, non_blocking=True), sizes)
                inputs = None if hidden is None else hidden.to(device, non_blocking=True)
                result = self._network.run(plan, inputs, batch.dp_tokens)
            used = len(batch.rows) if self._place.is_last_stage else tokens
            on_host = result[:used].to("cpu", non_blocking=True)
            return lambda: self._output(batch, on_host)

        return enqueue

    def _padded(self, batch: Batch, tokens: int) -> int:
        if batch.kind == "decode":
            return self._graphs.padded_rows(tokens) if self._graphs else tokens
        return round_up(max(tokens, 1), GPU_TOKEN_MULTIPLE if self._is_on_gpu else 1)

    def _received(self, batch: Batch, padded_tokens: int) -> Tensor:
        width, dtype = self._deployment.model.hidden_size, self._pool.shape.dtype
        padded = bytearray(batch.hidden).ljust(padded_tokens * width * dtype.itemsize, b"\0")
        return torch.frombuffer(padded, dtype=dtype).view(padded_tokens, width)

    def _output(self, batch: Batch, result: Tensor) -> Output:
        if not self._place.is_last_stage:
            return Output([], [], hidden=result.view(torch.uint8).numpy().tobytes())
        best = result.numpy()
        tokens, details = best[:, 0].astype(int), None
        if batch.kind == "prefill":
            details = [
                TokenDetails(logprobs[0], tuple(logprobs), tuple(top))
                for top, logprobs in zip(tokens.tolist(), best[:, 1].tolist(), strict=True)
            ]
        return Output(tokens[:, 0].tolist(), [row.rid for row in batch.rows if row.ends], details)
