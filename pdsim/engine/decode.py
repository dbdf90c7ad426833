"""A decode rank. A request goes prealloc, transfer, waiting, running, and is done."""

from collections.abc import Iterable
from itertools import islice
from typing import cast

from pdsim.core.batch import LAST_SAMPLED, Batch, Output, Row
from pdsim.core.events import FirstToken, Streamed
from pdsim.core.messages import Generate, KVPoll, Message
from pdsim.core.metadata import Metadata
from pdsim.core.ports import RankPorts
from pdsim.core.queues import (
    DECODE_FINISHING,
    DECODE_PREALLOC,
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DECODE_TRANSFER,
    DECODE_WAITING,
)
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.parts import Parts
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.engine.transfer.ends import DecodeEnd
from pdsim.engine.transfer.pairs import pair_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class DecodeScheduler(Scheduler[DecodeReq]):
    request_tables = (*Scheduler.request_tables, "handshaking", "first_tokens")

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        queues = self.queues
        self.prealloc, self.transfer = queues[DECODE_PREALLOC], queues[DECODE_TRANSFER]
        self.waiting, self.running = queues[DECODE_WAITING], queues[DECODE_RUNNING]
        self.finishing, self.retracted = queues[DECODE_FINISHING], queues[DECODE_RETRACTED]
        self.handshaking: dict[int, DecodeReq] = {}  # those in prealloc without agreed routes
        self.first_tokens: dict[int, Metadata] = {}  # of those that have yet to run
        self.last_batch_size = 0
        self.receiver = cast(
            DecodeEnd, parts.make(pair_of(parts, deployment.scenario).decode_end, self)
        )
        self.memory = parts.make(DecodeMemory, self)

    async def poll_queues(self) -> None:
        if self.quarantine:
            await self.poll_quarantine()
        if self.retracted:
            await self.resume()
        if self.handshaking:
            await self.poll_handshakes()
        if self.prealloc and self.may_admit():
            await self.preallocate()
        # Even while requests are retracted: finished transfers must run to make room for them.
        if self.transfer:
            await self.poll_transfer()

    # Intake

    def make_req(self, leg: Generate) -> DecodeReq:
        return DecodeReq(leg)

    def screen(self, req: DecodeReq) -> str | None:
        need = max(self.memory.admission_charge(req), req.input_tokens + req.max_new_tokens)
        if need > self.pool_tokens:
            return (
                f"with its output and num_reserved_decode_tokens it needs {need} tokens, "
                f"and decode's pool has {self.pool_tokens}"
            )
        return super().screen(req)

    def enqueue(self, req: DecodeReq) -> None:
        self.move(req, DECODE_PREALLOC)
        self.handshaking[req.rid] = req
        self.receiver.open(req)

    def on_peer_message(self, message: Message) -> None:
        self.receiver.on_message(message)

    def abort(self, req: DecodeReq) -> None:
        if req.queue != DECODE_FINISHING:
            super().abort(req)

    # Prealloc

    async def poll_handshakes(self) -> None:
        reqs = list(self.handshaking.values())
        polls = await self.vote("prealloc", reqs, self.receiver.poll)
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.FAILED:
                self.fail_transfer(req)
            elif poll == KVPoll.WAITING_FOR_INPUT:
                del self.handshaking[req.rid]

    def may_admit(self) -> bool:
        """Those that were retracted come first."""
        return not self.retracted

    async def preallocate(self) -> None:
        """First come, first served: the first that does not fit holds up the rest."""
        memory = self.memory
        retractable = memory.retractable_tokens()
        budget = memory.admission_budget(retractable)
        while req := self.next_to_admit():
            if not memory.has_row() or not self.kv.slots.free:
                lacks = "a row and a metadata slot; {} rows are in use, and {} slots are free"
                self.refuse(req, lacks, self.kv.rows_in_use, self.kv.slots.free)
                self.reach("decode_rows_full", req.rid)
                return
            if not memory.has_room_for(req):
                return
            if (need := memory.admission_need(req, retractable)) > budget:
                self.refuse(req, "{} tokens; the admission budget is {}", need, budget)
                self.reach("decode_pool_full", req.rid)
                # As running requests grow they become more retractable, which alone may admit it.
                if self.running and memory.admission_charge(req) <= memory.resume_budget():
                    self.changed = True
                return
            budget -= memory.admission_charge(req)
            await self.admit(req)

    def next_to_admit(self) -> DecodeReq | None:
        for req in self.prealloc.values():
            if req.rid not in self.handshaking:
                return req
        return None

    async def admit(self, req: DecodeReq) -> None:
        self.memory.allocate(req, req.input_tokens)
        req.kv_tokens = req.input_tokens
        self.kv.take_slot(req)
        self.move(req, DECODE_TRANSFER)
        await self.send_destinations(req)

    async def send_destinations(self, req: DecodeReq) -> None:
        self.receiver.start_transfer(req)

    # Transfer

    async def poll_transfer(self) -> None:
        reqs = list(self.transfer.values())
        polls = await self.vote("transfer", reqs, self.receiver.poll)
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.SUCCESS:
                self.commit(req)
            elif poll == KVPoll.FAILED:
                self.fail_transfer(req)

    def commit(self, req: DecodeReq) -> None:
        metadata = self.receiver.metadata(req)
        assert metadata is not None
        self.release_slot(req)
        self.close_transfer(req)
        self.take_first_token(req, metadata)
        self.move(req, DECODE_WAITING)
        if req.request.reject_first_token:
            self.fail(req, "failed", "the grammar rejected the first token")

    def take_first_token(self, req: DecodeReq, metadata: Metadata) -> None:
        self.first_tokens[req.rid] = metadata
        req.last_token = metadata.token
        req.final_kv_tokens = req.input_tokens + req.max_new_tokens - 1

    def fail_transfer(self, req: DecodeReq) -> None:
        self.fail(req, "failed", self.receiver.failure_of(req) or "failed on another rank")

    # Running

    async def next_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        if self.waiting:
            room = self.capacity.max_running - len(self.running)
            for req in list(islice(self.order_joining(), room)):
                self.join(req)
        if self.memory.full_requests():
            await self.make_room()
        return self.next_step()

    def order_joining(self) -> Iterable[DecodeReq]:
        return self.waiting.values()

    def next_step(self) -> tuple[Batch | None, list[DecodeReq]]:
        reqs = list(self.running.values())
        self.last_batch_size = len(reqs)
        if not reqs:
            return None, reqs
        rows = []
        for req in reqs:
            rows.append(Row(req.rid, req.request, req.pages, req.kv_tokens, 1, req.next_input))
            req.kv_tokens += 1
            req.next_input = LAST_SAMPLED
        return Batch("decode", rows), reqs

    def join(self, req: DecodeReq) -> None:
        """The prompt needs no forward pass here: stream the token that came with it."""
        self.move(req, DECODE_RUNNING)
        req.next_input = req.last_token
        self.stream_first_token(req)

    def stream_first_token(self, req: DecodeReq) -> None:
        if first := self.first_tokens.pop(req.rid, None):
            if self.is_leader:
                self.emit(FirstToken(req.rid, first.token, first.cached_tokens, first.details))
            if first.ended or req.max_new_tokens == 1:
                self.complete(req)

    def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
        self.finish_step(flight, output)

    def finish_step(self, flight: Flight[DecodeReq], output: Output) -> None:
        reqs, tokens = flight.reqs, output.tokens
        rids = [req.rid for req in reqs if req.queue == DECODE_RUNNING]
        if len(rids) < len(reqs):
            reqs, tokens = self.discard_ended(reqs, tokens)
        if self.is_leader and rids:
            self.emit(Streamed(rids, tokens))
        if tokens:
            self.note_tokens(reqs, tokens)
        ahead, ended = self.steps_in_flight(), output.ended
        for req in reqs:
            if req.kv_tokens - ahead >= req.final_kv_tokens or req.rid in ended:
                self.complete(req)

    def steps_in_flight(self) -> int:
        return len(self.in_flight)

    def note_tokens(self, reqs: Iterable[DecodeReq], tokens: list[int]) -> None:
        """A request that is retracted starts again from its last token."""
        for req, token in zip(reqs, tokens, strict=True):
            req.last_token = token

    def discard_ended(
        self, reqs: list[DecodeReq], tokens: list[int]
    ) -> tuple[list[DecodeReq], list[int]]:
        """Under overlap a request runs one step past its end. That was its last write."""
        kept = [index for index, req in enumerate(reqs) if req.queue == DECODE_RUNNING]
        for req in reqs:
            if req.queue == DECODE_FINISHING:
                self.release(req)
        return [reqs[index] for index in kept], tokens and [tokens[index] for index in kept]

    def complete(self, req: DecodeReq) -> None:
        self.answer(req, "completed")
        self.retire(req)

    # Retraction

    async def make_room(self) -> None:
        while not self.memory.step_fits():
            if self.in_flight:
                # It may end a request, and a victim's KV must be whole before it is copied.
                await self.finish_oldest()
                self.changed = True
            else:
                await self.retract(self.memory.pick_victim())
        if self.running:
            self.memory.grow()

    async def retract(self, req: DecodeReq) -> None:
        self.move(req, DECODE_RETRACTED)
        await self.kv.offload(req)
        self.memory.release(req)

    def order_retracted(self) -> Iterable[DecodeReq]:
        return self.retracted.values()

    async def resume(self) -> None:
        memory = self.memory
        budget = memory.resume_budget()
        for req in list(self.order_retracted()):
            need = memory.resume_need(req)
            if need > budget:
                self.refuse(req, "{} tokens; the budget for resuming is {}", need, budget)
                return
            if not memory.has_room_for(req):
                return
            budget -= need
            self.reach("resumed", req.rid)
            memory.allocate(req, req.kv_tokens)
            await self.kv.restore(req)
            self.drop_host_copy(req)
            self.move(req, DECODE_WAITING)

    def drop_host_copy(self, req: DecodeReq) -> None:
        self.kv.drop_host_copy(req)

    # The end

    def cancel_transfer(self, req: DecodeReq) -> None:
        self.handshaking.pop(req.rid, None)
        self.receiver.cancel(req)

    def retire(self, req: DecodeReq) -> None:
        if req.queue == DECODE_TRANSFER:
            self.hold(req)
        elif self.is_in_flight(req):
            # A network write does not wait for the stream, so these pages cannot be reused yet.
            self.move(req, DECODE_FINISHING)
        else:
            self.release(req)

    def is_settled(self, req: DecodeReq) -> bool:
        return self.receiver.is_settled(req)

    def release_pages(self, req: DecodeReq) -> None:
        self.memory.release(req)
        self.drop_host_copy(req)
        self.first_tokens.pop(req.rid, None)

    def close_transfer(self, req: DecodeReq) -> None:
        self.receiver.close(req)

    def needs(self, req: DecodeReq) -> str:
        if req.rid in self.handshaking:
            return "routes to prefill"
        if req.queue == DECODE_PREALLOC and not self.may_admit():
            return f"the {len(self.retracted)} retracted requests to be resumed first"
        if req.queue == DECODE_PREALLOC:
            return self.why_refused(req, "next_to_admit")
        if req.queue == DECODE_RETRACTED:
            return self.why_refused(req, "resume")
        if need_of_transfer := self.receiver.needs(req):
            return need_of_transfer
        if req.queue != DECODE_WAITING:
            return "a decode step"
        return self.why_refused(req, "join") if req.refusal else "a place in the running batch"
