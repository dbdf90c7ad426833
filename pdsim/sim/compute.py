"""What a forward pass does to memory, and the tokens that it gives."""

from pdsim.core.batch import LAST_SAMPLED, Batch, Output, Row
from pdsim.judge.tokens import placeholder_token
from pdsim.sim.kv import RankMemory


class Compute:
    """For one TP group. Only the toy model has tokens; provenance is kept for every model."""

    def __init__(self, memories: list[RankMemory]) -> None:
        self._memories = memories
        self._place = memories[0].place
        size = self._place.layout.attn_tp_size
        self._groups = [range(first, first + size) for first in range(0, len(memories), size)]
        self._is_prefill = self._place.role == "prefill"
        self._provenances = list(enumerate(memory.provenance for memory in memories))
        self._is_toy = memories[0].toy is not None
        self._last_sampled: dict[int, int] = {}

    def run(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        """An output for each rank. `may_end` spares looking for ends when there is none."""
        outputs: list[Output] = []
        if self._is_prefill:
            for ranks in self._groups:
                outputs += self._prefill(batches, ranks)
            return outputs
        return self._step(batches, offset, may_end)

    def _step(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        outputs: list[Output] = []
        for tokens in self.decode(batches, offset, 1):
            outputs.append(Output(tokens, _ended(batches[len(outputs)], offset) if may_end else []))
        return outputs

    def decode(self, batches: dict[int, Batch], offset: int, steps: int) -> list[list[int]]:
        """Each rank's tokens, step by step and then row by row."""
        tokens: list[list[int]] = []
        for rank, provenance in self._provenances:
            provenance.decode(batches[rank].rows, offset, steps)
            tokens.append([])
        if self._is_toy:
            for step in range(offset, offset + steps):
                self._decode_toy(batches, step, tokens)
        return tokens

    def _decode_toy(self, batches: dict[int, Batch], step: int, tokens: list[list[int]]) -> None:
        from pdsim.scenario import toy

        sampled = {}
        for ranks in self._groups:
            for index, row in enumerate(batches[ranks[0]].rows):
                is_given = step == 0 and row.token != LAST_SAMPLED
                token = row.token if is_given else self._last_sampled.get(row.rid, 0)
                checksum = sum(
                    memory.decode(batches[rank].rows[index], row.start + step, token)
                    for rank in ranks
                    if (memory := self._memories[rank].toy)
                )
                sampled[row.rid] = toy.sample(checksum, row.rid)
                for rank in ranks:
                    tokens[rank].append(sampled[row.rid])
        self._last_sampled = sampled

    def _prefill(self, batches: dict[int, Batch], ranks: range) -> list[Output]:
        for rank in ranks:
            self._record_prefill(self._memories[rank], batches[rank].rows)
        batch = batches[ranks[0]]
        ended = [row.rid for row in batch.rows if row.ends]
        if self._is_toy:
            output = self._prefill_toy(batches, ranks, ended)
        elif self._place.is_last_stage:
            output = Output([placeholder_token(row.request, row.rid) for row in batch.rows], ended)
        else:
            output = Output([], [])
        return [output] * len(ranks)

    def _record_prefill(self, memory: RankMemory, rows: list[Row]) -> None:
        memory.provenance.prefill(rows)

    def _prefill_toy(self, batches: dict[int, Batch], ranks: range, ended: list[int]) -> Output:
        from pdsim.scenario import toy

        batch = batches[ranks[0]]
        checksums = [
            int.from_bytes(batch.hidden[8 * index : 8 * index + 8], "little")
            + sum(
                memory.prefill(batches[rank].rows[index])
                for rank in ranks
                if (memory := self._memories[rank].toy)
            )
            for index in range(len(batch.rows))
        ]
        if not self._place.is_last_stage:
            return Output([], [], hidden=b"".join(each.to_bytes(8, "little") for each in checksums))
        tokens = [
            toy.sample(each, row.rid) for each, row in zip(checksums, batch.rows, strict=True)
        ]
        return Output(tokens, ended, [toy.details_of(token) for token in tokens])


def _ended(batch: Batch, offset: int) -> list[int]:
    return [
        row.rid
        for row in batch.rows
        if row.start + offset + 2 >= row.request.input_tokens + row.request.output_tokens
    ]
