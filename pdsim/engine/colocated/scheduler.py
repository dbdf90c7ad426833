"""A rank that does both phases. A request goes waiting, forward, running, and is done.

Prefill comes first: while a prompt can be admitted or has chunks left, running requests wait.
"""

from collections.abc import Sequence
from typing import cast

from pdsim.core.batch import Batch, Output
from pdsim.core.messages import Generate
from pdsim.core.metadata import Metadata
from pdsim.core.ports import RankPorts
from pdsim.core.queues import (
    DECODE_FINISHING,
    PREFILL_BOOTSTRAP,
    PREFILL_FORWARD,
    PREFILL_INFLIGHT,
    PREFILL_WAITING,
)
from pdsim.engine.colocated.memory import ColocatedBatcher, ColocatedMemory, ColocatedReq
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.parts import Parts
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class ColocatedScheduler(DecodeScheduler):
    """Stepping, retraction and resumption are decode's. Its transfer queues stay empty."""

    memory: ColocatedMemory

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.prompts, self.forward = self.queues[PREFILL_WAITING], self.queues[PREFILL_FORWARD]
        self.memory = parts.make(ColocatedMemory, self)
        self.batcher = parts.make(ColocatedBatcher, self, self.memory)
        self.is_decoding = False  # whether the last batch that it launched had a decode step

    # Intake

    def make_req(self, leg: Generate) -> DecodeReq:
        return ColocatedReq(leg)

    def screen(self, req: DecodeReq) -> str | None:
        tokens = req.input_tokens
        need = max(self.batcher.tokens_needed(tokens), tokens + req.max_new_tokens)
        if need > self.pool_tokens:
            return f"with its output it needs {need} tokens, and the pool has {self.pool_tokens}"
        return Scheduler.screen(self, req)

    def enqueue(self, req: DecodeReq) -> None:
        if not self.running and not self.forward:
            self.memory.expect_afresh()
        self.move(req, PREFILL_BOOTSTRAP)  # only passed through, so that its stage has an end
        self.move(req, PREFILL_WAITING)

    # Batches

    async def next_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        for req in list(self.order_joining()):
            self.join(req)
        batch, reqs = await self.choose_batch()
        self.is_decoding = batch is not None and batch.kind != "prefill"
        return batch, reqs

    async def choose_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        batch, reqs = self.next_prefill()
        return (batch, reqs) if batch else await self.next_decode()

    async def next_decode(self) -> tuple[Batch | None, list[DecodeReq]]:
        if not self.is_decoding:
            # Only the step just before may stand in for a token, and by now they are known.
            for req in self.running.values():
                req.next_input = req.last_token
        batch, reqs = await super().next_batch()
        self.memory.count_steps(1 if batch else 0)
        return batch, reqs

    def next_prefill(self) -> tuple[Batch | None, list[DecodeReq]]:
        may_admit = self.prompts and self.may_admit() and not self.batcher.is_full
        if not may_admit and not self.batcher.chunked:
            return None, []
        rows, reqs = self.batcher.form()
        self.changed = True
        return (Batch("prefill", rows) if rows else None), cast(list[DecodeReq], reqs)

    def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
        if flight.batch.kind == "decode":
            super().finish(flight, output)
            return
        self.changed = True
        reqs = cast(Sequence[ColocatedReq], flight.reqs)
        for index, (req, row) in enumerate(zip(reqs, flight.batch.rows, strict=True)):
            if req.queue == DECODE_FINISHING:  # it was aborted under this pass
                self.release(req)
                continue
            self.batcher.cache_computed(req, row.start + row.count)
            if row.samples_a_token:
                details = output.details[index] if output.details else None
                token, ended = output.tokens[index], req.rid in output.ended
                self.finish_prompt(
                    req, Metadata(req.room, token, ended, req.cached_tokens, details)
                )

    def finish_prompt(self, req: DecodeReq, first: Metadata) -> None:
        self.move(req, PREFILL_INFLIGHT)  # likewise: there is nothing to send
        self.take_first_token(req, first)
        if req.request.reject_first_token:
            self.reach("first_token_rejected", req.rid)
            self.fail(req, "failed", "the grammar rejected the first token")
        else:
            self.join(req)

    def steps_in_flight(self) -> int:
        return sum([flight.batch.kind in ("decode", "mixed") for flight in self.in_flight])

    async def retract(self, req: DecodeReq) -> None:
        await super().retract(req)
        self.batcher.is_full = False
        self.memory.expect_as_of(self.running.values())

    # The end

    def retire(self, req: DecodeReq) -> None:
        if self.batcher.chunked is cast(ColocatedReq, req):
            self.batcher.chunked = None
        super().retire(req)

    def release_pages(self, req: DecodeReq) -> None:
        self.batcher.is_full = False
        super().release_pages(req)

    def on_memory_freed(self) -> None:
        self.batcher.is_full = False

    def cancel_transfer(self, req: DecodeReq) -> None:
        pass

    def close_transfer(self, req: DecodeReq) -> None:
        pass

    def needs(self, req: DecodeReq) -> str:
        if req.queue == PREFILL_WAITING:
            return self.why_refused(req, "order_waiting")
        return "its forward pass" if req.queue == PREFILL_FORWARD else super().needs(req)
