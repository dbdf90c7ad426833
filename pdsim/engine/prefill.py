"""A prefill rank. A request goes bootstrap, waiting, forward, inflight, and is done."""

from itertools import count

from pdsim.core.batch import Batch, Output
from pdsim.core.messages import Ballot, Cancel, Destinations, Generate, KVPoll, Message
from pdsim.core.metadata import Metadata
from pdsim.core.pages import pages_for
from pdsim.core.ports import RankPorts
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_FORWARD, PREFILL_INFLIGHT, PREFILL_WAITING
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.parts import Parts
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.engine.sender import KVSender
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class PrefillScheduler(Scheduler[PrefillReq]):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.bootstrap = self.add_queue(PREFILL_BOOTSTRAP, is_long=True)
        self.waiting = self.add_queue(PREFILL_WAITING, is_long=True)
        self.inflight = self.add_queue(PREFILL_INFLIGHT)
        self.sender = parts.make(KVSender, self)
        self.batcher = parts.make(PrefillBatcher, self)
        self._arrivals = count()

    async def run(self) -> None:
        await self.ports.routes.register()
        await super().run()

    async def poll_queues(self) -> None:
        if self.sender.orphans:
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
        req.order = next(self._arrivals)
        return req

    def screen(self, req: PrefillReq) -> str | None:
        if self.batcher.tokens_needed(req.input_tokens) > self.pool_tokens:
            return f"{req.input_tokens} tokens do not fit prefill's pool of {self.pool_tokens}"
        return super().screen(req)

    def enqueue(self, req: PrefillReq) -> None:
        self.move(req, PREFILL_BOOTSTRAP)
        self.sender.open(req)

    def on_peer_message(self, message: Message) -> None:
        if isinstance(message, Destinations):
            self.sender.on_destinations(message)
        elif isinstance(message, Cancel):
            self.sender.on_cancel(message)

    # Bootstrap

    async def poll_bootstrap(self) -> None:
        if reqs := await self.nominate():
            self.apply_bootstrap(reqs, await self.vote("bootstrap", reqs, self.sender.poll))

    async def nominate(self) -> list[PrefillReq]:
        """The queue has no bound, so ranks vote only on those that the leader sees could leave."""
        group = self.ports.attn_tp
        reqs = self.bootstrap_candidates() if group.rank == 0 else []
        if group.size == 1:
            return reqs
        own = Ballot(PREFILL_BOOTSTRAP, tuple(req.rid for req in reqs))
        [ballot] = await group.broadcast("nominate", [own])
        assert isinstance(ballot, Ballot)
        return [self.bootstrap[rid] for rid in ballot.rids]

    def bootstrap_candidates(self) -> list[PrefillReq]:
        sender = self.sender
        candidates = dict(sender.needs_poll)
        for req in self.bootstrap.values():
            if not self.is_due(sender.rooms[req.room].opened_ns + sender.bootstrap_timeout_ns):
                break
            candidates[req.rid] = req
        return sorted(candidates.values(), key=lambda req: req.order)

    def apply_bootstrap(self, reqs: list[PrefillReq], polls: list[int]) -> None:
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.FAILED:
                self.fail_transfer(req)
            elif poll == KVPoll.WAITING_FOR_INPUT:
                self.leave_bootstrap(req)

    def leave_bootstrap(self, req: PrefillReq) -> None:
        if not self.slots.free:
            self.reach("prefill_slots_full", req.rid)
            return
        req.slot = self.slots.take(req.rid)
        self.sender.needs_poll.pop(req.rid, None)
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

    def fail_transfer(self, req: PrefillReq) -> None:
        self.fail(req, "failed", self.sender.rooms[req.room].failure or "failed on another rank")

    def cancel_transfer(self, req: PrefillReq) -> None:
        self.sender.fail(self.sender.rooms[req.room], "prefill gave up")

    def retire(self, req: PrefillReq) -> None:
        if self.batcher.chunked is req:
            self.batcher.chunked = None
        if req.pages:
            self.hold(req)
        else:
            self.release(req)

    def is_settled(self, req: PrefillReq) -> bool:
        return not self.sender.rooms[req.room].chunks_out and not self.is_in_flight(req)

    def release_pages(self, req: PrefillReq) -> None:
        self.batcher.release(req)

    def close_transfer(self, req: PrefillReq) -> None:
        self.sender.close(req.room)

    def is_caught_up(self) -> bool:
        if self.waiting or self.quarantine or self.in_flight or self.batcher.chunked:
            return False
        if self.sender.needs_poll or self.ports.pp.size > 1:
            return False
        return not any(self.sender.rooms[req.room].failure for req in self.inflight.values())

    def flush_cache(self) -> None:
        self.batcher.cache.reset()
        super().flush_cache()

    def needs(self, req: PrefillReq) -> str:
        room = self.sender.rooms.get(req.room)
        if room is None:
            return "its room, which is gone"
        if req.queue == PREFILL_BOOTSTRAP:
            if not room.is_ready:
                return f"destinations from decode; {len(room.destinations)} have come"
            return f"the other ranks' votes and a metadata slot; {self.slots.free} are free"
        if req.queue == PREFILL_WAITING:
            return f"{req.input_tokens} tokens; {self.batcher.available_tokens()} are available"
        if req.queue == PREFILL_FORWARD:
            return f"its forward pass; {req.kv_tokens} of {req.input_tokens} tokens were launched"
        if room.chunks_out:
            return f"{room.chunks_out} chunks to be written"
        return "to be polled, and the other ranks' votes"
