"""A prefill rank. A request goes bootstrap, waiting, forward, inflight, and is done."""

from itertools import count
from typing import cast

from pdsim.core.batch import Batch, Output
from pdsim.core.messages import Ballot, Generate, KVPoll, Message
from pdsim.core.metadata import Metadata
from pdsim.core.pages import pages_for
from pdsim.core.ports import RankPorts
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_FORWARD, PREFILL_INFLIGHT, PREFILL_WAITING
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.parts import Parts
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.engine.transfer.ends import PrefillEnd
from pdsim.engine.transfer.pairs import pair_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class PrefillScheduler(Scheduler[PrefillReq]):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.bootstrap, self.waiting = self.queues[PREFILL_BOOTSTRAP], self.queues[PREFILL_WAITING]
        self.inflight = self.queues[PREFILL_INFLIGHT]
        self.sender = cast(
            PrefillEnd, parts.make(pair_of(parts, deployment.scenario).prefill_end, self)
        )
        self.batcher = parts.make(PrefillBatcher, self)
        self.__arrivals = count()

    async def run(self) -> None:
        await self.ports.routes.register()
        await super().run()

    async def poll_queues(self) -> None:
        self.sender.expire_orphans()
        if self.bootstrap:
            await self.poll_bootstrap()
        if self.inflight:
            await self.poll_inflight()
        if self.quarantine:
            await self.poll_quarantine()

    # Intake

    def make_req(self, leg: Generate) -> PrefillReq:
        req = PrefillReq(leg)
        req.order = next(self.__arrivals)
        return req

    def screen(self, req: PrefillReq) -> str | None:
        if self.batcher.tokens_needed(req.input_tokens) > self.pool_tokens:
            return f"{req.input_tokens} tokens do not fit prefill's pool of {self.pool_tokens}"
        return super().screen(req)

    def enqueue(self, req: PrefillReq) -> None:
        self.move(req, PREFILL_BOOTSTRAP)
        self.sender.open(req)

    def on_peer_message(self, message: Message) -> None:
        self.sender.on_message(message)

    # Bootstrap

    async def poll_bootstrap(self) -> None:
        if reqs := await self.nominate():
            self.apply_bootstrap(reqs, await self.vote("bootstrap", reqs, self.sender.poll))

    async def nominate(self) -> list[PrefillReq]:
        """The queue has no bound, so ranks vote only on those that the leader sees could leave."""
        group = self.ports.attn_tp
        reqs = self.sender.worth_polling(self.bootstrap) if group.rank == 0 else []
        if group.size == 1:
            return reqs
        own = Ballot(PREFILL_BOOTSTRAP, tuple(req.rid for req in reqs))
        [ballot] = await group.broadcast("nominate", [own])
        assert isinstance(ballot, Ballot)
        return [self.bootstrap[rid] for rid in ballot.rids]

    def apply_bootstrap(self, reqs: list[PrefillReq], polls: list[int]) -> None:
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.FAILED:
                self.fail_transfer(req)
            elif poll == KVPoll.WAITING_FOR_INPUT:
                self.leave_bootstrap(req)

    def leave_bootstrap(self, req: PrefillReq) -> None:
        if not self.kv.slots.free:
            self.refuse(req, "a metadata slot; all {} are in use", self.kv.slots.size)
            self.reach("prefill_slots_full", req.rid)
            return
        self.kv.take_slot(req)
        self.sender.on_admitted(req)
        self.move(req, PREFILL_WAITING)

    # Forward

    async def next_batch(self) -> tuple[Batch | None, list[PrefillReq]]:
        if not self.waiting and not self.batcher.chunked:
            return None, []
        rows, reqs = self.batcher.form()
        return (Batch("prefill", rows) if rows else None), reqs

    def finish(self, flight: Flight[PrefillReq], output: Output) -> None:
        """Only now are the pages written, so only now may they be cached and sent."""
        self.changed = True
        for index, (req, row) in enumerate(zip(flight.reqs, flight.batch.rows, strict=True)):
            if req.queue != PREFILL_FORWARD:
                continue
            computed = row.start + row.count
            self.batcher.cache_computed(req, computed)
            if computed < req.input_tokens:
                self.reach("prefill.chunk", req.rid)
                self.sender.send(req, computed // self.page_size, is_last=False)
            else:
                details = output.details[index] if output.details else None
                token, ended = output.tokens[index], req.rid in output.ended
                self.finish_prompt(
                    req, Metadata(req.room, token, ended, req.cached_tokens, details)
                )

    def finish_prompt(self, req: PrefillReq, metadata: Metadata) -> None:
        assert req.slot is not None
        self.move(req, PREFILL_INFLIGHT)
        self.ports.transport.store_metadata(req.slot, metadata)
        self.sender.send(req, pages_for(req.input_tokens, self.page_size), is_last=True)
        if req.request.reject_first_token:
            self.reject_first_token(req)

    def reject_first_token(self, req: PrefillReq) -> None:
        self.reach("first_token_rejected", req.rid)
        self.fail(req, "failed", "the grammar rejected the first token")

    # Inflight, and the end

    async def poll_inflight(self) -> None:
        reqs = list(self.inflight.values())
        self.apply_inflight(reqs, await self.vote("inflight", reqs, self.sender.poll))

    def apply_inflight(self, reqs: list[PrefillReq], polls: list[int]) -> None:
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.SUCCESS:
                self.answer(req, "completed")
                self.release(req)
            elif poll == KVPoll.FAILED:
                self.fail_transfer(req)
            elif poll == KVPoll.TRANSFERRING:
                self.sender.on_computed(req)

    def fail_transfer(self, req: PrefillReq) -> None:
        self.fail(req, "failed", self.sender.failure_of(req) or "failed on another rank")

    def cancel_transfer(self, req: PrefillReq) -> None:
        self.sender.give_up(req)

    def retire(self, req: PrefillReq) -> None:
        if self.batcher.chunked is req:
            self.batcher.chunked = None
        if req.pages:
            self.hold(req)
        else:
            self.release(req)

    def is_settled(self, req: PrefillReq) -> bool:
        return self.sender.is_settled(req) and not self.is_in_flight(req)

    def release_pages(self, req: PrefillReq) -> None:
        self.batcher.release(req)

    def close_transfer(self, req: PrefillReq) -> None:
        self.sender.close(req.room)

    def needs(self, req: PrefillReq) -> str:
        if need := self.sender.needs(req):
            return need
        if req.queue == PREFILL_BOOTSTRAP:
            return self.why_refused(req, "poll_bootstrap")
        if req.queue == PREFILL_WAITING:
            return self.why_refused(req, "order_waiting")
        if req.queue == PREFILL_FORWARD:
            return f"its forward pass; {req.kv_tokens} of {req.input_tokens} tokens were launched"
        return "to be polled, and the other ranks' votes"
