"""What a forward pass does to memory when its rows carry extras: copies, adapters and drafts."""

from msgspec.structs import replace

from pdsim.core.batch import LAST_SAMPLED, Batch, Output, PageCopy, Row, details_of
from pdsim.judge.tokens import Misread, Writer, placeholder_token
from pdsim.scenario.acceptance import Acceptance
from pdsim.scenario.deployment import Deployment
from pdsim.sim.compute import Compute
from pdsim.sim.kv import RankMemory


class FeatureCompute(Compute):
    def __init__(self, memories: list[RankMemory], deployment: Deployment) -> None:
        super().__init__(memories)
        keys = deployment.scenario.speculative
        self._acceptance = keys and Acceptance(keys, deployment.scenario.seed)
        self._draft_tokens = deployment.step_tokens
        self._has_adapters = bool(deployment.scenario.lora)
        self._adapters: list[dict[int, int]] = [{} for _ in memories]  # by rank and slot
        self._rejected: dict[int, int] = {}  # by the last step, for each rid

    def run(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        for rank, batch in batches.items() if self._has_adapters else ():
            self._use_adapters(rank, batch.rows)
        return super().run(batches, offset, may_end)

    def _step(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        if not self._acceptance:
            return super()._step(batches, offset, may_end)
        outputs: list[Output] = []
        rejected: dict[int, int] = {}
        sampled: dict[int, int] = {}
        for ranks in self._groups:
            rows = [self._settled(batches[rank].rows) for rank in ranks]
            output = self._verify(self._acceptance, ranks, rows, sampled)
            for row, accepted in zip(rows[0], output.accepted, strict=True):
                rejected[row.rid] = row.count - accepted
            outputs += [output] * len(ranks)
        self._rejected, self._last_sampled = rejected, sampled
        return outputs

    def _settled(self, rows: list[Row]) -> list[Row]:
        return [row.settled(self._rejected.get(row.rid, 0)) for row in rows]

    def _verify(
        self, acceptance: Acceptance, ranks: range, rows: list[list[Row]], sampled: dict[int, int]
    ) -> Output:
        """`rows` has those of each rank."""
        accepted = [min(r.count, acceptance.tokens(r.request, r.rid, r.start)) for r in rows[0]]
        tokens: list[int] = []
        if self._is_toy:
            by_row = self._verify_toy(ranks, rows, accepted)
            accepted, tokens = list(map(len, by_row)), [token for each in by_row for token in each]
            sampled |= {row.rid: each[-1] for row, each in zip(rows[0], by_row, strict=True)}
        for rank, own in zip(ranks, rows, strict=True):
            self._memories[rank].provenance.verify(own, accepted)
            for row in own:
                if not row.has_own_draft_input:
                    self._misread(rank, row, "a hidden state that is not its own")
        ended = [r.rid for r, n in zip(rows[0], accepted, strict=True) if r.ends_after(n)]
        return Output(tokens, ended, accepted=accepted)

    def _verify_toy(self, ranks: range, rows: list[list[Row]], drawn: list[int]) -> list[list[int]]:
        from pdsim.scenario.toy import MODULUS
        from pdsim.scenario.toy_pass import Shares, verify

        passes = [toy.passes for rank in ranks if (toy := self._memories[rank].toy)]

        def step_all(offset: int, tokens: list[int], are_kept: list[bool]) -> list[Shares]:
            sums = []
            for index, (token, is_kept) in enumerate(zip(tokens, are_kept, strict=True)):
                shares = [
                    each.step(own[index], own[index].start + offset, token, is_kept)
                    for each, own in zip(passes, rows, strict=True)
                ]
                checksum, draft = map(sum, zip(*shares, strict=True))
                sums.append((checksum % MODULUS, draft % MODULUS))
            return sums

        last = self._last_sampled
        inputs = [last.get(r.rid, 0) if r.token == LAST_SAMPLED else r.token for r in rows[0]]
        return verify(rows[0], inputs, drawn, self._draft_tokens, step_all)

    def _prefill(self, batches: dict[int, Batch], ranks: range) -> list[Output]:
        outputs = super()._prefill(batches, ranks)
        if not self._acceptance or self._is_toy or not self._place.is_last_stage:
            return outputs
        rows = batches[ranks[0]].rows
        details = [details_of(placeholder_token(row.request, row.rid)) for row in rows]
        return [replace(outputs[0], details=details)] * len(ranks)

    def _record_prefill(self, memory: RankMemory, rows: list[Row]) -> None:
        """A copy within a row parts it in two. The toy's pass makes that copy of its values."""
        provenance = memory.provenance
        for row in rows:
            for copy in _copies(row):
                if copy.position <= row.start:
                    memory.write(
                        memory.read(copy.source), copy.target, 0, self._copier(memory, row)
                    )
        for row in rows:
            start, end = row.start, row.start + row.count
            for copy in _copies(row):
                if copy.position > row.start:
                    provenance.prefill([replace(row, start=start, count=copy.position - start)])
                    provenance.write(
                        provenance.read(copy.source), copy.target, self._copier(memory, row)
                    )
                    start = copy.position
            if start < end:
                provenance.prefill([replace(row, start=start, count=end - start)])

    def _use_adapters(self, rank: int, rows: list[Row]) -> None:
        slots, toy = self._adapters[rank], self._memories[rank].toy
        for row in rows:
            if row.extras and row.extras.loads_adapter:
                slots[row.extras.adapter_slot] = row.request.adapter
        if toy:
            toy.passes.load_adapters(rows)
        for row in rows:
            if not row.extras or slots.get(row.extras.adapter_slot) != row.request.adapter:
                self._misread(rank, row, "the weights of another adapter")

    def _misread(self, rank: int, row: Row, found: str) -> None:
        memory, index = self._memories[rank], max(0, row.start - row.request.input_tokens + 1)
        misread = Misread(row.rid, index, memory.place.node, row.start, -1, found, None)
        memory.provenance.on_misread(misread)

    @staticmethod
    def _copier(memory: RankMemory, row: Row) -> Writer:
        return Writer("copy", row.rid, memory.place.node, memory.provenance.now_ns())


def _copies(row: Row) -> tuple[PageCopy, ...]:
    return row.extras.copies if row.extras else ()
