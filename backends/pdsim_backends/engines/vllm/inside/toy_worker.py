"""The toy model as a vLLM worker. It calls the connector as the GPU model runner does."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from pdsim.core.events import Launched
from pdsim.core.keys import ns_from_ms
from pdsim.judge.judge import Judge
from pdsim.scenario import toy
from pdsim.scenario.schema import Timing
from pdsim_backends.engines.vllm.inside.errors import SimulatedError
from pdsim_backends.engines.vllm.inside.network import Network, rids_in
from pdsim_backends.engines.vllm.inside.process import here
from pdsim_backends.engines.vllm.profile import SLOW_LAUNCHES

HEAD_SIZE = 32  # the least that vLLM's CPU attention takes
END_OFFSET = 1 << 15  # the upper half of the vocabulary ends a sequence
_FOREIGN = 253  # no value of the toy's own


class ModelRunnerError(SimulatedError):
    pass


class ToyModel(torch.nn.Module):
    """For the registry alone."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def forward(self, input_ids: Any, positions: Any) -> None: ...

    def compute_logits(self, hidden_states: Any) -> None: ...


@dataclass
class _Sequence:
    rid: int
    tokens: list[int]
    blocks: list[int]
    computed: int


class _Pass(AsyncModelRunnerOutput):  # type: ignore[misc]
    """It reads and writes KV as it ends: as late as a device may."""

    def __init__(self, names: list[str], rows: list[tuple[_Sequence, int, int]]) -> None:
        self.rows = rows  # with each one's start and end
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[])
        self.ended = here().host.signal("a forward pass")
        self.has_ended = False
        self.take_transfer_results: Any = None

    def wait(self) -> None:
        if not self.has_ended:
            here().wait(self.ended)

    def get_output(self) -> Any:
        self.wait()
        if self.take_transfer_results:
            self.take_transfer_results(self.output)
        return self.output

    def get_kv_connector_output(self) -> Any:
        return self.output.kv_connector_output


class ToyWorker(WorkerBase):  # type: ignore[misc]
    def init_device(self) -> None:
        self._process = process = here()
        process.parts[ToyWorker] = self
        self._judge, self._network = process.part(Judge), process.part(Network)
        self._shard = toy.ToyShard(self._judge.deployment.model, process.place.shard)
        self._sequences: dict[str, _Sequence] = {}
        self._stream: deque[_Pass] = deque()
        self._step: Any = None

    def load_model(self, **options: Any) -> None:
        pass

    def synchronize_device(self) -> None:
        pass

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        shard = self._process.place.shard
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=len(shard.kv_heads),
            head_size=HEAD_SIZE,
            dtype=torch.float16,
        )
        config = KVCacheLayerConfig(FullAttentionManager.config(), spec)
        return {f"layers.{layer}.attn": config for layer in shard.layers}

    def determine_available_memory(self) -> int:
        return 1 << 40  # the number of blocks is given

    def initialize_from_config(self, config: Any) -> None:
        kv_transfer_state.ensure_kv_transfer_initialized(self.vllm_config, config)
        connector = kv_transfer_state.get_kv_transfer_group()
        self._process.globals[kv_transfer_state, "_KV_CONNECTOR_AGENT"] = connector
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self._caches = allocate_kv_cache(config, torch.device("cpu"), layout)
        self._kv = self._stacked([cache.numpy().view(np.int16) for cache in self._caches.values()])
        self.glue = ActiveKVConnector(self.vllm_config, self._caches)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any]:
        return {(0, self._process.place.tp_rank): self.glue.kv_connector.get_handshake_metadata()}

    def next_kv_transfer_poll_time(self) -> Any:
        return self.glue.next_poll_time() if hasattr(self, "glue") else None

    def poll_kv_transfers(self) -> None:
        self.glue.poll()

    def execute_model(self, step: Any) -> Any:
        if step.scheduled_spec_decode_tokens or step.kv_cache_block_copies:
            raise self._network.refuse("a step with draft tokens, or with copies of blocks")
        self._update_sequences(step)
        if not step.total_num_scheduled_tokens:
            return self.glue.no_forward(step)
        self._step = step
        self.glue.pre_forward(step)
        self.glue.finish_forward()
        return None

    def sample_tokens(self, grammar: Any) -> Any:
        step, counts = self._step, self._step.num_scheduled_tokens
        sequences = map(self._sequence, counts)
        rows = [
            (each, each.computed, each.computed + count)
            for each, count in zip(sequences, counts.values(), strict=True)
        ]
        self._stream.append(forward := _Pass(list(counts), rows))
        if len(self._stream) == 1:
            self._process.host.spawn("stream", self._run_stream())
        if (self._judge.deployment.scenario.stand_ins or {}).get(SLOW_LAUNCHES):
            forward.wait()
        forward.take_transfer_results = self.glue.transfer_results_taker()
        forward.output.kv_connector_output = self.glue.post_forward(step.finished_req_ids)
        return forward

    def overwrite(self, blocks: list[int]) -> None:
        self._kv[:, blocks] = _FOREIGN

    def _stacked(self, layers: list[Any]) -> Any:
        """One view of them all, by layer, block, head, position and element."""
        first, starts = layers[0], [layer.ctypes.data for layer in layers]
        if len(gaps := set(np.diff(starts).tolist()) or {0}) > 1 or first.ndim != 4:
            raise self._network.refuse("a KV cache of another layout")
        return as_strided(first, (len(layers), *first.shape), (*gaps, *first.strides))

    def _sequence(self, name: str) -> _Sequence:
        if name not in self._sequences:
            raise ModelRunnerError("a step has a request that the model runner was never given")
        return self._sequences[name]

    def _update_sequences(self, step: Any) -> None:
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens = [int(token) for token in new.prefill_token_ids]
            self._sequences[new.req_id] = _Sequence(
                rids_in(new.req_id)[0], tokens, list(new.block_ids[0]), new.num_computed_tokens
            )
        known = step.scheduled_cached_reqs
        for name, blocks, computed in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            sequence = self._sequence(name)
            sequence.blocks += blocks[0] if blocks else ()
            sequence.computed = computed
        if step.new_block_ids_to_zero:
            self._kv[:, step.new_block_ids_to_zero] = 0

    async def _run_stream(self) -> None:
        process, timing = self._process, self._judge.deployment.scenario.timing or Timing()
        while self._stream:
            rows = (forward := self._stream[0]).rows
            tokens = sum(end - start for _, start, end in rows)
            kind = process.place.role if tokens == len(rows) else "prefill"
            process.ports.emit(Launched(kind, [row[0].rid for row in rows], tokens))
            duration_ns = ns_from_ms(timing.prefill_ms if kind == "prefill" else timing.decode_ms)
            self._judge.busy(now_ns := process.host.now_ns(), now_ns + duration_ns)
            await process.host.sleep(duration_ns)
            shares = [[self._forward(*row) for row in rows]]
            if process.ports.tp.size > 1:
                shares = await process.ports.tp.all_gather("all-reduce", shares[0])
            for (sequence, _, end), *parts in zip(rows, *shares, strict=True):
                is_due = end >= len(sequence.tokens)
                sampled = [self._sample(sequence, sum(parts))] if is_due else []
                forward.output.sampled_token_ids.append(sampled)
            self._stream.popleft()
            forward.has_ended = True
            forward.ended.set()

    def _forward(self, sequence: _Sequence, start: int, end: int) -> int:
        """Past the end of its tokens or its block table, a runner finds zeros."""
        size = self.cache_config.block_size
        tokens = [token % END_OFFSET for token in sequence.tokens[start:end]]
        tokens += [0] * (end - start - len(tokens))
        table = np.array(sequence.blocks + [0] * (end // size + 1 - len(sequence.blocks)))
        pages, offsets = np.divmod(np.arange(start, end), size)
        self._kv[:, table[pages], :, offsets] = self._shard.kv(tokens, start)[..., None]
        keys, values = (self._kv[..., at][:, table].astype(np.int64) for at in (0, -1))
        read = (3 * keys - 2 * values).transpose(1, 3, 0, 2)  # by block, position, layer and head
        return self._shard.checksum(read.reshape(-1, *read.shape[2:])[:end])

    def _sample(self, sequence: _Sequence, checksum: int) -> int:
        request, token = self._network.requests[sequence.rid], toy.sample(checksum, sequence.rid)
        is_last = len(sequence.tokens) + 1 == request.input_tokens + request.output_tokens
        sequence.tokens.append(token + END_OFFSET * is_last)
        return sequence.tokens[-1]
