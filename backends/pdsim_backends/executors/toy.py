"""The checksum model on a real pool, so that a wrong byte anywhere changes a token."""

import time
from collections.abc import Callable

import numpy as np
import torch

from pdsim.core.batch import LAST_SAMPLED, Batch, Output, Row
from pdsim.scenario import toy
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.schema import Timing
from pdsim.scenario.topology import Place
from pdsim_backends.executors import hidden_states
from pdsim_backends.executors.filler import filler_batch
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import AllReduce, Enqueue

_DIGITS = len(toy.to_digits(0))
_WARM_TOKENS = 4096
_ROW_ALIGNMENT = 32  # keeps the all-reduce in whole 16-byte packets for each of 16 ranks
_LARGEST_READ = 1024  # well above any true value; bounds what stray bytes can decode to


class ToyForward:
    def __init__(
        self, deployment: Deployment, place: Place, pool: KVPool, all_reduce: AllReduce
    ) -> None:
        self._shard = toy.ToyShard(deployment.model, place.shard)
        self._vocab_size = deployment.model.vocab_size
        self._timing = deployment.scenario.timing
        self._place = place
        self._pool = pool
        self._all_reduce = all_reduce
        self._computing_s = 0.0
        self._last_sampled: dict[int, int] = {}

    def prepare(self, batch: Batch) -> Enqueue[Output]:
        def enqueue() -> Callable[[], Output]:
            output = self._run_timed(batch, self._timing) if self._timing else self._run(batch)
            return lambda: output

        return enqueue

    def warm_up(self) -> None:
        hidden = torch.zeros(1, dtype=torch.int64)
        for tokens in (1, min(_WARM_TOKENS, self._pool.shape.slots)):
            self._run(filler_batch(self._place, self._pool.shape, tokens, hidden))

    def _run_timed(self, batch: Batch, timing: Timing) -> Output:
        """KV is touched as late as can be, going by how long the last pass took to compute."""
        is_prefill, stages = batch.kind == "prefill", self._place.layout.pp_size
        duration_s = (timing.prefill_ms / stages if is_prefill else timing.decode_ms) / 1e3
        end_s = time.monotonic() + duration_s
        time.sleep(max(duration_s / 2, duration_s - self._computing_s))
        began_s = time.monotonic()
        output = self._run(batch)
        self._computing_s = time.monotonic() - began_s
        time.sleep(max(0, end_s - time.monotonic()))
        return output

    def _run(self, batch: Batch) -> Output:
        slots = [self._pool.index(row.pages, row.start + row.count) for row in batch.rows]
        for row, row_slots in zip(batch.rows, slots, strict=True):
            self._write(self._inputs(batch, row), row.start, row_slots[row.start :])
        shares = [self._shard.checksum(self._read(row_slots)) for row_slots in slots]
        checksums = np.array(self._sum_over_ranks(batch, shares), dtype="<i8")
        if self._place.pp_rank > 0:
            checksums += hidden_states.take(batch.hidden).cpu().numpy()
        if not self._place.is_last_stage:
            hidden = torch.from_numpy(checksums).to(self._pool.device)
            return Output([], [], hidden=hidden_states.hold(hidden))
        rids = [row.rid for row in batch.rows]
        tokens = list(map(toy.sample, checksums.tolist(), rids))
        if batch.kind == "decode":
            self._last_sampled = dict(zip(rids, tokens, strict=True))
        details = list(map(toy.details_of, tokens)) if batch.kind == "prefill" else None
        return Output(tokens, [row.rid for row in batch.rows if row.ends], details)

    def _inputs(self, batch: Batch, row: Row) -> list[int]:
        if batch.kind == "prefill":
            return row.request.token_ids(row.start, row.start + row.count, self._vocab_size)
        return [self._last_sampled[row.rid] if row.token == LAST_SAMPLED else row.token]

    def _write(self, tokens: list[int], start: int, slots: torch.Tensor) -> None:
        values = torch.from_numpy(self._shard.kv(tokens, start)).to(self._pool.kv)
        self._pool.kv[:, :, slots] = values.transpose(0, 1)[:, None, :, :, None]

    def _read(self, slots: torch.Tensor) -> toy.Ints:
        """A head whose elements differ reads as a value that no token has."""
        kv = self._pool.kv[:, :, slots].float().nan_to_num().clamp(0, _LARGEST_READ)
        low, high = kv.amin(dim=(1, 4)), kv.amax(dim=(1, 4))
        values: toy.Ints = (high + (high != low) * _LARGEST_READ).long().cpu().numpy()
        return values.transpose(1, 0, 2)

    def _sum_over_ranks(self, batch: Batch, shares: list[int]) -> list[int]:
        """Under DP attention each group has its own rows of the one all-reduce, as in an MLP."""
        if self._place.layout.tp_size == 1:
            return shares
        first, rows = sum(batch.dp_tokens[: self._place.dp_rank]), sum(batch.dp_tokens)
        rows = (max(rows, len(shares), 1) + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
        digits = torch.zeros(rows, _DIGITS, dtype=torch.bfloat16)
        own = slice(first, first + len(shares))
        digits[own] = torch.tensor(list(map(toy.to_digits, shares))).view(-1, _DIGITS)
        summed = self._all_reduce(digits.to(self._pool.device))
        return list(map(toy.from_digits, summed[own].long().tolist()))
