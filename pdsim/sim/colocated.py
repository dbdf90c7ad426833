"""Memory and forward passes on ranks that do both prefill and decode."""

from pdsim.core.batch import Batch, Output, Row
from pdsim.core.pages import Pages, cut, page_count
from pdsim.sim.compute import Compute
from pdsim.sim.feature_compute import FeatureCompute
from pdsim.sim.provenance import Provenance

_IDLE = Batch("idle", [])


class SharedProvenance(Provenance):
    """Running requests share their prompts' pages, so a write there has no one reader to alert.

    Blind spot: a prompt is checked when its request's pages change and at its end-of-sequence
    token, not at each step.
    """

    def prefill(self, rows: list[Row]) -> None:
        for row in rows:
            self._alert(self._pages_from(row, row.start))
        super().prefill(rows)

    def check_prompt(self, row: Row) -> None:
        self._check(row, row.request.input_tokens, 0)

    def _watched_pages(self, row: Row) -> Pages:
        return self._pages_from(row, row.request.input_tokens)

    def _pages_from(self, row: Row, position: int) -> Pages:
        return cut(row.pages, position // self._page_size, page_count(row.pages))


class MixedCompute(Compute):
    """One pass may hold prompts and steps: in one batch, or in different attention groups."""

    def run(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        steps, chunks = dict(batches), {}
        for rank, batch in batches.items():
            if batch.kind == "prefill":
                steps[rank], chunks[rank] = _IDLE, batch
            elif batch.kind == "mixed":
                steps[rank], chunks[rank] = batch.unmixed()
        outputs = super().run(steps, offset, may_end)
        for rank, output in enumerate(outputs):
            provenance = self._memories[rank].provenance
            for row in steps[rank].rows if output.ended else ():
                if row.rid in output.ended:
                    provenance.check_prompt(row)
        for ranks in self._groups:
            if ranks[0] in chunks:
                for rank, first in zip(ranks, self._prefill(chunks, ranks), strict=True):
                    step = outputs[rank]
                    outputs[rank] = Output(
                        step.tokens + first.tokens,
                        step.ended + first.ended,
                        first.details,
                        accepted=step.accepted,
                    )
        return outputs


class MixedFeatureCompute(FeatureCompute, MixedCompute):
    pass
