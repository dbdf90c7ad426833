"""The checksum model on a real pool, so that a wrong byte anywhere changes a token."""

import time
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace

from pdsim.core.batch import LAST_SAMPLED, Batch, Output, Row
from pdsim.scenario import toy
from pdsim.scenario.acceptance import Acceptance
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.schema import Timing
from pdsim.scenario.topology import Place
from pdsim.scenario.toy_pass import Shares, ToyPass, verify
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
        scenario = deployment.scenario
        self._passes = ToyPass(deployment, place, self)
        self._acceptance = scenario.speculative and Acceptance(scenario.speculative, scenario.seed)
        self._step_tokens = deployment.step_tokens
        self._mixes = scenario.colocated and deployment.mixes_batches
        self._rejected: dict[int, int] = {}  # by the last step, for each rid
        self._kv_tokens = deployment.capacities[place.role].pages * scenario.page_size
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
        for tokens in (1, min(_WARM_TOKENS, self._kv_tokens)):
            self._run(filler_batch(self._place, self._pool.shape, tokens, hidden))

    def _run_timed(self, batch: Batch, timing: Timing) -> Output:
        """KV is touched as late as can be, going by how long the last pass took to compute."""
        is_prefill, stages = batch.kind in ("prefill", "mixed"), self._place.layout.pp_size
        duration_s = (timing.prefill_ms / stages if is_prefill else timing.decode_ms) / 1e3
        end_s = time.monotonic() + duration_s
        time.sleep(max(duration_s / 2, duration_s - self._computing_s))
        began_s = time.monotonic()
        output = self._run(batch)
        self._computing_s = time.monotonic() - began_s
        time.sleep(max(0, end_s - time.monotonic()))
        return output

    def _run(self, batch: Batch) -> Output:
        if not self._mixes:
            return self._run_unmixed(batch)
        # Both halves, even if empty, so that the attention groups' all-reduces pair up.
        step, prompts = (
            self._run_unmixed(replace(half, dp_tokens=batch.dp_tokens)) for half in batch.unmixed()
        )
        tokens, ended = step.tokens + prompts.tokens, step.ended + prompts.ended
        return Output(tokens, ended, prompts.details, accepted=step.accepted)

    def _run_unmixed(self, batch: Batch) -> Output:
        passes, rows = self._passes, batch.rows
        passes.load_adapters(rows)
        if self._acceptance and self._place.role == "decode" and batch.kind != "prefill":
            return self._verify(batch, self._acceptance)
        if batch.kind == "prefill":
            shares = list(map(passes.prefill, rows))
        else:
            shares = [passes.step(row, row.start, self._input(row))[0] for row in rows]
        checksums = np.array(self._sum_over_ranks(batch, shares), dtype="<i8")
        for _ in range(self._step_tokens - 1 if self._place.role == "decode" else 0):
            self._sum_over_ranks(batch, [])  # another attention group may be verifying drafts
        if self._place.pp_rank > 0:
            checksums += hidden_states.take(batch.hidden).cpu().numpy()
        if not self._place.is_last_stage:
            hidden = torch.from_numpy(checksums).to(self._pool.device)
            return Output([], [], hidden=hidden_states.hold(hidden))
        rids = [row.rid for row in rows]
        tokens = list(map(toy.sample, checksums.tolist(), rids))
        if batch.kind == "decode":
            self._last_sampled = dict(zip(rids, tokens, strict=True))
        details = list(map(toy.details_of, tokens)) if batch.kind == "prefill" else None
        return Output(tokens, [row.rid for row in rows if row.ends], details)

    def _verify(self, batch: Batch, acceptance: Acceptance) -> Output:
        rows = [row.settled(self._rejected.get(row.rid, 0)) for row in batch.rows]

        def step_all(offset: int, tokens: list[int], are_kept: list[bool]) -> list[Shares]:
            shares = [
                share
                for row, token, is_kept in zip(rows, tokens, are_kept, strict=True)
                for share in self._passes.step(row, row.start + offset, token, is_kept)
            ]
            sums = self._sum_over_ranks(batch, shares)
            return list(zip(sums[::2], sums[1::2], strict=True))

        drawn = [acceptance.tokens(row.request, row.rid, row.start) for row in rows]
        by_row = verify(rows, list(map(self._input, rows)), drawn, self._step_tokens, step_all)
        pairs = list(zip(rows, by_row, strict=True))
        self._last_sampled = {row.rid: tokens[-1] for row, tokens in pairs}
        self._rejected = {row.rid: row.count - len(tokens) for row, tokens in pairs}
        return Output(
            [token for tokens in by_row for token in tokens],
            [row.rid for row, tokens in pairs if row.ends_after(len(tokens))],
            accepted=list(map(len, by_row)),
        )

    def _input(self, row: Row) -> int:
        return self._last_sampled[row.rid] if row.token == LAST_SAMPLED else row.token

    def write_slots(self, slots: toy.Ints, values: toy.Ints) -> None:
        on_device = torch.from_numpy(values).to(self._pool.kv)
        self._pool.kv[:, :, self._index(slots)] = on_device.transpose(0, 1)[:, None, :, :, None]

    def _index(self, slots: toy.Ints) -> torch.Tensor:
        return torch.from_numpy(slots).to(self._pool.device)

    def read_slots(self, slots: toy.Ints) -> toy.Ints:
        """A head whose elements differ reads as a value that no token has."""
        kv = self._pool.kv[:, :, self._index(slots)].float().nan_to_num().clamp(0, _LARGEST_READ)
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
