"""The toy forward pass, over SGLang's own KV pool and request table."""

from importlib import import_module
from typing import Any

import numpy as np
import torch

from pdsim import toy
from pdsim.scenario.model import Model
from pdsim.scenario.request import Request
from pdsim.scenario.topology import Shard
from pdsim_backends.sglang.inside.names import rid_of
from pdsim_backends.sglang.wire import Forward, RankSpec

# Added to the token on which a request really ends. SGLang is told that every token from here up
# ends a sequence, so it learns of the end as it would from a model, and the checksum survives.
STOP = 1 << 15


def shape_of(batch: Any) -> Forward:
    """The positions that a ScheduleBatch computes."""
    rids, lengths = [rid_of(req.rid) for req in batch.reqs], batch.seq_lens.tolist()
    if batch.forward_mode.is_decode():
        return Forward("decode", rids, [length - 1 for length in lengths], [1] * len(rids))
    return Forward("prefill", rids, list(batch.prefix_lens), list(batch.extend_lens))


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
        self.passes = 0
        self.requests: dict[int, Request] = {}
        scheduler.model_config.hf_eos_token_id = set(range(STOP, 2 * STOP))

    def run(self, shape: Forward, batch: Any) -> Any:
        """`batch` is what SGLang hands its worker."""
        self.passes += 1
        inputs, rows = (batch.input_ids % STOP).tolist(), batch.req_pool_indices.tolist()
        fresh, offset = [], 0
        for start, count in zip(shape.starts, shape.counts, strict=True):
            fresh.append(self._toy.kv(inputs[offset : offset + count], start))
            offset += count
        self._store(batch.out_cache_loc, np.concatenate(fresh))

        table = self._scheduler.req_to_token_pool.req_to_token
        ends = [start + count for start, count in zip(shape.starts, shape.counts, strict=True)]
        kv = self._load(torch.cat([table[row, :end] for row, end in zip(rows, ends, strict=True)]))
        shares = [
            self._toy.checksum(part) for part in np.split(kv, np.cumsum(ends[:-1], dtype=int))
        ]
        stops = [self._stops(rid, end) for rid, end in zip(shape.rids, ends, strict=True)]
        outputs = [[*toy.to_digits(share), stop] for share, stop in zip(shares, stops, strict=True)]
        summed = torch.tensor(outputs, dtype=torch.bfloat16)
        torch.distributed.all_reduce(summed, group=self._scheduler.tp_group.device_group)
        tokens = [
            toy.sample(toy.from_digits(digits), rid) + STOP * stop
            for rid, (*digits, stop) in zip(shape.rids, summed.int().tolist(), strict=True)
        ]
        return self._result(torch.tensor(tokens))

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
