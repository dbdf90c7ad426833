"""A colocated rank whose running requests take a step in every pass, beside the prompts' chunks."""

from msgspec.structs import replace

from pdsim.core.batch import Batch, Output, Row
from pdsim.core.pages import pages_for
from pdsim.core.ports import RankPorts
from pdsim.engine.colocated.memory import ColocatedBatcher
from pdsim.engine.colocated.scheduler import ColocatedScheduler
from pdsim.engine.parts import Parts
from pdsim.engine.req import DecodeReq, PrefillReq
from pdsim.engine.scheduler import Flight
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class MixedBatcher(ColocatedBatcher):
    def budget_tokens(self) -> int:
        """The steps count against the chunk, but always leave it a page."""
        stepping = self.round_up(len(self.memory.running) * self.scheduler.deployment.step_tokens)
        return max(self.page_size, self.chunk_tokens - stepping)

    def take_pages(self, req: PrefillReq, tokens: int) -> None:
        """For the whole prompt at once, or the steps could use up what a later chunk needs."""
        if (lacking := req.input_tokens - req.capacity_tokens) > 0:
            self.kv.take_pages(req, pages_for(lacking, self.page_size))


class MixedScheduler(ColocatedScheduler):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.batcher = parts.make(MixedBatcher, self, self.memory)

    async def choose_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        step, stepping = await self.next_decode()
        chunks, prompts = self.next_prefill()
        if step is None or chunks is None:
            return step or chunks, stepping or prompts
        # Admission may have taken back their spare pages.
        rows: list[Row] = [
            replace(row, pages=req.pages) for row, req in zip(step.rows, stepping, strict=True)
        ]
        return Batch("mixed", rows + chunks.rows), stepping + prompts

    def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
        if flight.batch.kind != "mixed":
            super().finish(flight, output)
            return
        step, chunks = flight.batch.unmixed()
        steps, prompts = len(step.rows), len(chunks.rows)
        super().finish(
            Flight(step, flight.reqs[:steps], flight.forward),
            Output(output.tokens[:-prompts], output.ended, accepted=output.accepted),
        )
        super().finish(
            Flight(chunks, flight.reqs[steps:], flight.forward),
            Output(output.tokens[-prompts:], output.ended, output.details),
        )
