"""The toy forward pass, over SGLang's own KV pool and request table.

As on a GPU, a pass's KV reaches the pool only when the pass ends on the scenario's clock. Later
passes, which are behind it on the stream, see it all the same; a transfer does not.
"""

import pickle
from collections import deque
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from pdsim.core.request import Request
from pdsim.scenario import toy
from pdsim.scenario.topology import Shard
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.libraries.streams import Passes, current_stream
from pdsim_backends.engines.sglang.inside.libraries.threads import Waiters
from pdsim_backends.engines.sglang.names import rid_of
from pdsim_backends.engines.sglang.wire import AwaitForward, Collective, Forward

# Added to the token on which a request really ends. SGLang is told that every token from here up
# ends a sequence, so it learns of the end as it would from a model, and the checksum survives.
STOP = 1 << 15
END_TOKENS = frozenset(range(STOP, 2 * STOP))


def shape_of(batch: Any) -> Forward:
    """The positions that a ScheduleBatch computes."""
    if batch.forward_mode.is_idle():
        return Forward("idle", [], [], [])
    rids, lengths = [rid_of(req.rid) for req in batch.reqs], batch.seq_lens.tolist()
    if batch.forward_mode.is_decode():
        return Forward("decode", rids, [length - 1 for length in lengths], [1] * len(rids))
    prompts = [len(req.origin_input_ids) for req in batch.reqs]
    chunked = [rid for rid, end, prompt in zip(rids, lengths, prompts, strict=True) if end < prompt]
    return Forward("prefill", rids, list(batch.prefix_lens), list(batch.extend_lens), chunked)


@dataclass
class _Pass:
    shape: Forward
    reqs: list[Any]
    written: dict[int, toy.Ints]  # by token slot
    read: list[int]  # token slots, request after request
    earlier: list[list[int]] | None  # each request's checksum and stop, from earlier stages
    result: Any = None  # if it was handed back before the pass ended


class ToyForward:
    """`fences_reuse`: whether SGLang keeps writers off pages that a discarded step still writes."""

    def __init__(self, gate: Gate, scheduler: Any, fences_reuse: bool) -> None:
        self._gate, self._spec, self._scheduler = gate, gate.spec, scheduler
        spec, pool = gate.spec, scheduler.token_to_kv_pool_allocator.get_kvcache()
        shard = Shard(range(*spec.layers), range(*spec.attention_heads), range(*spec.kv_heads))
        self._toy = _toy_shard(spec.model, shard)
        self.buffers = [
            buffer
            for layer in shard.layers
            for buffer in (pool.get_key_buffer(layer), pool.get_value_buffer(layer))
        ]
        self._bits = [buffer.view(torch.uint16).numpy() for buffer in self.buffers]
        self._fences_reuse = fences_reuse
        self._is_overlapped = not (
            spec.server_args["disable_overlap_schedule"] or spec.server_args["pp_size"] > 1
        )
        self._passes = gate.part(Passes)
        self._running: deque[_Pass] = deque()
        self._launches = Waiters()
        self.requests: dict[int, Request] = {}
        scheduler.model_config.hf_eos_token_id = END_TOKENS
        if self._is_overlapped:
            gate.spawn("stream", self._run_stream)

    def launch(self, shape: Forward, reqs: list[Any], batch: Any, proxy: Any) -> Any:
        """`batch` is what SGLang hands its worker. Returns what the worker hands back."""
        work = _Pass(shape, reqs, {}, [], proxy and proxy["hidden_states"].tolist())
        if shape.rids:
            self._plan(work, batch)
        self._running.append(work)
        self._passes.launched += 1
        current_stream().passes = self._passes.launched
        self._gate.tell(shape)
        if not self._is_overlapped:
            self._end_oldest()
            return self._result(self._sums(work, "launch"), shape)
        # Not before, for this waits for the group's other ranks, which may be paused.
        work.result = self._result(self._sums(work, "launch"), shape)
        self._launches.wake()
        return work.result

    def _plan(self, work: _Pass, batch: Any) -> None:
        table = self._scheduler.req_to_token_pool.req_to_token.numpy()
        inputs = [token % STOP for token in batch.input_ids.tolist()]
        slots, offset = batch.out_cache_loc.tolist(), 0
        rows = batch.req_pool_indices.tolist()
        for row, start, count in zip(rows, work.shape.starts, work.shape.counts, strict=True):
            kv = self._toy.kv(inputs[offset : offset + count], start)
            work.written.update(zip(slots[offset : offset + count], kv, strict=True))
            work.read += table[row, : start + count].tolist()
            offset += count

    def _run_stream(self) -> None:
        """A decode step is computed again as it ends, to show a write that landed meanwhile."""
        while self._launches.wait_until(lambda: self._running and self._running[0].result):
            work = self._running[0]
            self._end_oldest(is_final=False)
            if work.shape.kind == "decode":
                work.result.next_token_ids[:] = self._tokens(
                    self._sums(work, "end", ()), work.shape
                )
            self._finish()

    def _end_oldest(self, is_final: bool = True) -> None:
        self._gate.wait(AwaitForward())
        work = self._running[0]
        if work.shape.kind == "decode" and not self._fences_reuse:
            slots = zip(list(work.written), work.reqs, strict=False)
            for slot in [slot for slot, req in slots if req.finished() or req.is_retracted]:
                del work.written[slot]
        if work.written:
            self._store(list(work.written), np.array(list(work.written.values())))
        if is_final:
            self._finish()

    def _finish(self) -> None:
        self._running.popleft()
        self._passes.over += 1
        self._passes.waiters.wake()

    def _sums(self, work: _Pass, moment: str, unfinished: Any = None) -> list[list[int]]:
        """For each request, its checksum and whether it stops, over the attention group."""
        shape, spec = work.shape, self._spec
        if not shape.rids:
            return []
        kv = self._load(work.read)
        for each in self._running if unfinished is None else unfinished:
            for index, slot in enumerate(work.read):
                if slot in each.written:
                    kv[index] = each.written[slot]
        sums, offset = [], 0
        for rid, start, count in zip(shape.rids, shape.starts, shape.counts, strict=True):
            end, request = start + count, self.requests.get(rid)  # the leader alone knows it
            stops = request is not None and end + 1 >= request.input_tokens + request.output_tokens
            sums.append([self._toy.checksum(kv[offset : offset + end]), int(stops)])
            offset += end
        shares = [sums]
        if len(spec.attention_group) > 1:
            meeting = Collective(moment, spec.attention_group, "forward", pickle.dumps(sums))
            shares = [pickle.loads(each) for each in self._gate.wait(meeting).payloads]
        if work.earlier:
            shares.append(work.earlier)
        if len(shares) == 1:
            return sums
        return [
            [sum(column) for column in zip(*rows, strict=True)]
            for rows in zip(*shares, strict=False)
        ]

    def _tokens(self, sums: list[list[int]], shape: Forward) -> torch.Tensor:
        tokens = [
            toy.sample(checksum, rid) + STOP * bool(stops)
            for rid, (checksum, stops) in zip(shape.rids, sums, strict=True)
        ]
        return torch.tensor(tokens, dtype=torch.int64)

    def _store(self, slots: list[int], kv: toy.Ints) -> None:
        bits = (kv.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)  # as bfloat16
        index = np.array(slots)
        for number, buffer in enumerate(self._bits):
            buffer[index] = bits[:, number // 2, :, None]

    def _load(self, slots: list[int]) -> toy.Ints:
        """A head whose elements disagree reads as 0, which no right head does."""
        index = np.array(slots)
        bits = np.array([buffer[index] for buffer in self._bits])
        bits = bits.reshape(-1, 2, *bits.shape[1:])  # layer, key or value, token, head, element
        first = bits[:, :1, :, :, :1]
        whole = first[:, 0, :, :, 0] * (bits == first).all(axis=(1, 4))
        kv: toy.Ints = (whole.astype(np.uint32) << 16).view(np.float32).astype(np.int64)
        return kv.swapaxes(0, 1)

    def _result(self, sums: list[list[int]], shape: Forward) -> Any:
        result = import_module("sglang.srt.managers.scheduler").GenerationBatchResult
        if not self._spec.is_last_stage:
            proxy = import_module("sglang.srt.model_executor.forward_batch_info").PPProxyTensors
            hidden = torch.tensor(sums, dtype=torch.int64).reshape(-1, 2)
            return result(pp_hidden_states_proxy_tensors=proxy({"hidden_states": hidden}))
        logits = import_module("sglang.srt.layers.logits_processor").LogitsProcessorOutput
        tokens = self._tokens(sums, shape)
        return result(logits_output=logits(next_token_logits=None), next_token_ids=tokens)


_toy_shard = cache(toy.ToyShard)
