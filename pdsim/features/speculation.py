"""Speculative decoding: a step verifies several tokens for each request, and keeps some.

The draft model's KV has a pool of its own, whose pages go with those of the same number.
"""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from pdsim.core.batch import Batch, Output, Row, TokenDetails
from pdsim.core.events import Counted, Streamed
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages, pages_for
from pdsim.core.placement import Placement
from pdsim.core.ports import RankPorts
from pdsim.core.queues import DECODE_RUNNING
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part, Parts
from pdsim.engine.req import DecodeReq, Req
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.features.memory import extras_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class Speculation(Part):
    """Until a step's result is in, `kv_tokens` counts all of its drafts as accepted."""

    request_tables = ("draft_inputs",)

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.draft_tokens = scheduler.deployment.step_tokens
        self.draft_inputs: dict[int, TokenDetails | None] = {}  # of those yet to take a step

    def take_draft_input(self, req: DecodeReq, metadata: Metadata) -> None:
        """The first drafts come from the top-k and hidden state that prefill left."""
        self.draft_inputs[req.rid] = metadata.details

    def accept(self, req: DecodeReq, accepted: int) -> None:
        req.kv_tokens -= self.draft_tokens - accepted
        if accepted < self.draft_tokens:
            self.scheduler.reach("draft_rejected", req.rid)

    def tokens_to_stream(self, req: DecodeReq, start: int, accepted: int) -> int:
        """A step may run past max_new_tokens."""
        if start + accepted > req.final_kv_tokens:
            self.scheduler.reach("draft_cut_short", req.rid)
        return min(accepted, req.final_kv_tokens - start)


class SpeculativeDecode(DecodeScheduler):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.speculation = parts.make(Speculation, self)

    def screen(self, req: DecodeReq) -> str | None:
        need = req.input_tokens + req.max_new_tokens + self.speculation.draft_tokens - 1
        if need > self.pool_tokens:
            return f"with its drafts it needs {need} tokens, and the pool has {self.pool_tokens}"
        return super().screen(req)

    def take_first_token(self, req: DecodeReq, metadata: Metadata) -> None:
        super().take_first_token(req, metadata)
        self.speculation.take_draft_input(req, metadata)

    def next_step(self) -> tuple[Batch | None, list[DecodeReq]]:
        batch, reqs = super().next_step()
        if batch is None:
            return batch, reqs
        count = self.speculation.draft_tokens
        for req in reqs:
            req.kv_tokens += count - 1
        rows = [Row(r.rid, r.request, r.pages, r.start, count, r.token) for r in batch.rows]
        return replace(batch, rows=rows), reqs

    def launch(self, batch: Batch, reqs: list[DecodeReq]) -> None:
        unsettled, inputs = self.__stepping(), self.speculation.draft_inputs
        for row in batch.rows:
            extras = extras_of(row)
            extras.follows_a_step = row.rid in unsettled
            if row.start >= row.request.input_tokens:
                extras.draft_input = inputs.pop(row.rid, None)
        super().launch(batch, reqs)

    def finish_step(self, flight: Flight[DecodeReq], output: Output) -> None:
        speculation, unsettled = self.speculation, self.__stepping()
        by_count: dict[int, list[tuple[int, list[int]]]] = {}
        ended, first = [], 0
        for req, accepted in zip(flight.reqs, output.accepted, strict=True):
            tokens, first = output.tokens[first : first + accepted], first + accepted
            if req.queue != DECODE_RUNNING:
                continue
            start = req.kv_tokens - speculation.draft_tokens * (1 + (req.rid in unsettled))
            count = speculation.tokens_to_stream(req, start, accepted)
            by_count.setdefault(count, []).append((req.rid, tokens[:count]))
            speculation.accept(req, accepted)
            self.memory.give_back(req)
            if tokens:
                self.note_tokens([req], tokens[-1:])
            if start + accepted >= req.final_kv_tokens or req.rid in output.ended:
                ended.append(req)
        self.discard_ended(flight.reqs, [])
        if self.is_leader and by_count:
            self.__stream(by_count)
        for req in ended:
            self.complete(req)

    def release_pages(self, req: DecodeReq) -> None:
        super().release_pages(req)
        self.speculation.draft_inputs.pop(req.rid, None)

    def __stream(self, by_count: dict[int, list[tuple[int, list[int]]]]) -> None:
        for count, rows in by_count.items():
            tokens = [token for step in zip(*[t for _, t in rows], strict=True) for token in step]
            self.emit(Streamed([rid for rid, _ in rows], tokens, count))
        self.emit(Counted("verified_rows", sum(map(len, by_count.values()))))

    def __stepping(self) -> set[int]:
        """The rids that have a step in flight."""
        return {
            row.rid
            for flight in self.in_flight
            for row in flight.batch.rows
            if row.start >= row.request.input_tokens
        }


class RoomForDrafts(DecodeMemory):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.__drafts = scheduler.deployment.step_tokens

    def full_requests(self) -> list[DecodeReq]:
        drafts = self.__drafts
        return [r for r in self.running.values() if r.kv_tokens + drafts > r.capacity_tokens]

    def pages_lacking(self, reqs: Collection[DecodeReq]) -> int:
        drafts, size = self.__drafts, self.page_size
        return sum([pages_for(r.kv_tokens + drafts - r.capacity_tokens, size) for r in reqs])

    def step_fits(self) -> bool:
        if not (fits := super().step_fits()):
            self.scheduler.reach("draft_pool_full")
        return fits

    def resume_need(self, req: DecodeReq) -> int:
        return max(super().resume_need(req), self.round_up(req.kv_tokens + self.__drafts))


class DraftKV(KVMemory):
    def backing(self, pages: Pages) -> Pages:
        return self.space.with_draft(pages)

    def placement(self, req: Req) -> Placement:
        return replace(super().placement(req) or Placement(), draft_offset=self.space.draft.first)


MIXINS = (SpeculativeDecode, RoomForDrafts, DraftKV)
