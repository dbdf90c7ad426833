"""Memory and forward passes on ranks that do both prefill and decode."""

from pdsim.core.batch import Batch, Output, Row
from pdsim.core.pages import Pages, cut, page_count
from pdsim.sim.compute import Compute
from pdsim.sim.provenance import Provenance

_IDLE = Batch("idle", [])


class SharedProvenance(Provenance):
    """Running requests share their prompts' pages, so a write there has no one reader to alert.

    Blind spot: a prompt is checked when its request's pages change and at its end-of-sequence
    token, not at each step.
    """

    def prefill(self, rows: list[Row]) -> None:
        for row in rows:
            self._claim(self._pages_from(row, row.start), None)
        super().prefill(rows)

    def check_prompt(self, row: Row) -> None:
        self._check(row, row.request.input_tokens, 0)

    def _watched_pages(self, row: Row) -> Pages:
        return self._pages_from(row, row.request.input_tokens)

    def _pages_from(self, row: Row, position: int) -> Pages:
        return cut(row.pages, position // self._page_size, page_count(row.pages))


class MixedCompute(Compute):
    """Under DP attention, one pass may be prefill for some groups and decode for the others."""

    def run(self, batches: dict[int, Batch], offset: int, may_end: bool) -> list[Output]:
        steps = {rank: _IDLE if each.kind == "prefill" else each for rank, each in batches.items()}
        outputs = super().run(steps, offset, may_end)
        for rank, output in enumerate(outputs):
            provenance = self._memories[rank].provenance
            assert isinstance(provenance, SharedProvenance)
            for row in steps[rank].rows if output.ended else ():
                if row.rid in output.ended:
                    provenance.check_prompt(row)
        for ranks in self._groups:
            if batches[ranks[0]].kind == "prefill":
                outputs[ranks.start : ranks.stop] = self._prefill(batches, ranks)
        return outputs
