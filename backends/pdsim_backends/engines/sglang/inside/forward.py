"""The toy forward pass, over SGLang's own KV pool and request table."""

from collections import deque
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from pdsim.core.request import Request
from pdsim.scenario import toy
from pdsim.scenario.model import Model
from pdsim.scenario.topology import Shard
from pdsim_backends.engines.sglang.inside.names import rid_of
from pdsim_backends.engines.sglang.wire import Forward, RankSpec

# Added to the token on which a request really ends. SGLang is told that every token from here up
# ends a sequence, so it learns of the end as it would from a model, and the checksum survives.
STOP = 1 << 15


def shape_of(batch: Any) -> Forward:
    """The positions that a ScheduleBatch computes."""
    rids, lengths = [rid_of(req.rid) for req in batch.reqs], batch.seq_lens.tolist()
    if batch.forward_mode.is_decode():
        return Forward("decode", rids, [length - 1 for length in lengths], [1] * len(rids))
    prompts = [len(req.origin_input_ids) for req in batch.reqs]
    chunked = [rid for rid, end, prompt in zip(rids, lengths, prompts, strict=True) if end < prompt]
    return Forward("prefill", rids, list(batch.prefix_lens), list(batch.extend_lens), chunked)


class _Pass(NamedTuple):
    rids: list[int]
    ends: list[int]
    written: torch.Tensor  # pages
    kv: toy.Ints
    read: torch.Tensor  # pages, request after request


class ToyForward:
    def __init__(self, spec: RankSpec, scheduler: Any) -> None:
        shard = Shard(
            range(spec.model["layers"]), range(*spec.attention_heads), range(*spec.kv_heads)
        )
        fields: dict[str, Any] = spec.model
        self._toy = toy.ToyShard(Model(name="toy", **fields), shard)
        self._scheduler = scheduler
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        self._keys = [pool.get_key_buffer(layer) for layer in range(spec.model["layers"])]
        self._values = [pool.get_value_buffer(layer) for layer in range(spec.model["layers"])]
        self._steps: deque[_Pass] = deque()
        self.passes = 0
        self.requests: dict[int, Request] = {}
        scheduler.model_config.hf_eos_token_id = set(range(STOP, 2 * STOP))

    def launch(self, shape: Forward, batch: Any) -> Any:
        """`batch` is what SGLang hands its worker. Returns what the worker hands back."""
        self.passes += 1
        inputs, fresh, offset = (batch.input_ids % STOP).tolist(), [], 0
        for start, count in zip(shape.starts, shape.counts, strict=True):
            fresh.append(self._toy.kv(inputs[offset : offset + count], start))
            offset += count
        table, rows = (
            self._scheduler.req_to_token_pool.req_to_token,
            batch.req_pool_indices.tolist(),
        )
        ends = [start + count for start, count in zip(shape.starts, shape.counts, strict=True)]
        read = torch.cat([table[row, :end] for row, end in zip(rows, ends, strict=True)])
        work = _Pass(shape.rids, ends, batch.out_cache_loc.clone(), np.concatenate(fresh), read)
        self._store(work.written, work.kv)
        if shape.kind == "decode":
            self._steps.append(work)
        return self._result(self._sample(work))

    def finish_step(self, batch: Any, result: Any) -> None:
        """A decode step is computed again as it ends, to show a write that landed meanwhile.

        Rows whose result SGLang will throw away are not written again: their pages may be gone.
        """
        work = self._steps.popleft()
        wanted = {rid_of(req.rid) for req in batch.reqs if not (req.finished() or req.is_retracted)}
        rows = [row for row, rid in enumerate(work.rids) if rid in wanted]
        self._store(work.written[rows], work.kv[rows])
        result.next_token_ids = self._sample(work)

    def _sample(self, work: _Pass) -> torch.Tensor:
        parts = np.split(self._load(work.read), np.cumsum(work.ends[:-1], dtype=int))
        shares = [
            [*toy.to_digits(self._toy.checksum(kv)), self._stops(rid, end)]
            for kv, rid, end in zip(parts, work.rids, work.ends, strict=True)
        ]
        summed = torch.tensor(shares, dtype=torch.bfloat16)
        torch.distributed.all_reduce(summed, group=self._scheduler.tp_group.device_group)
        tokens = [
            toy.sample(toy.from_digits(digits), rid) + STOP * stop
            for rid, (*digits, stop) in zip(work.rids, summed.int().tolist(), strict=True)
        ]
        return torch.tensor(tokens)

    def _stops(self, rid: int, end: int) -> bool:
        """The leader alone knows the requests; the all-reduce tells the other ranks."""
        request = self.requests.get(rid)
        return request is not None and end + 1 >= request.input_tokens + request.output_tokens

    def _store(self, slots: torch.Tensor, kv: toy.Ints) -> None:
        values = torch.from_numpy(kv).to(self._keys[0].dtype)
        for layer, buffers in enumerate(zip(self._keys, self._values, strict=True)):
            for buffer in buffers:
                buffer[slots] = values[:, layer, :, None]

    def _load(self, slots: torch.Tensor) -> toy.Ints:
        """A head whose elements disagree reads as 0, which no right head does."""
        layers = [
            torch.cat([keys[slots], values[slots]], dim=-1)
            for keys, values in zip(self._keys, self._values, strict=True)
        ]
        kv = torch.stack(layers, dim=1)
        whole = (kv == kv[..., :1]).all(dim=-1)
        return (kv[..., 0] * whole).long().numpy()

    def _result(self, tokens: torch.Tensor) -> Any:
        logits = import_module("sglang.srt.layers.logits_processor").LogitsProcessorOutput
        result = import_module("sglang.srt.managers.scheduler").GenerationBatchResult
        return result(logits_output=logits(next_token_logits=None), next_token_ids=tokens)
