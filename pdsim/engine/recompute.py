"""A decode rank that computes a prompt itself when it could not read its KV."""

from pdsim.core.batch import Batch, Output, Row
from pdsim.core.messages import KVPoll
from pdsim.core.metadata import Metadata
from pdsim.core.ports import RankPorts
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.parts import Parts
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Flight
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

# A loss ranks above a read under way, so that it wins a vote only once every rank's have ended.
_READING, _LOST = KVPoll.WAITING_FOR_INPUT, KVPoll.TRANSFERRING


class RecomputingScheduler(DecodeScheduler):
    """The request stays in the transfer queue, and its chunks run alone, between decode steps."""

    request_tables = (*DecodeScheduler.request_tables, "recomputing")

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.recomputing: dict[int, DecodeReq] = {}
        chunk, size = deployment.scenario.prefill.chunked_prefill_size, self.page_size
        self.__chunk_tokens = max(1, chunk // place.layout.dp_size // size) * size
        if chunk < 0:
            self.__chunk_tokens = self.pool_tokens
        self.__was_recomputing = False  # in the last pass that it launched

    async def poll_transfer(self) -> None:
        reqs = [req for req in self.transfer.values() if req.rid not in self.recomputing]
        polls = await self.vote("transfer", reqs, self.poll_read) if reqs else []
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.SUCCESS:
                self.commit(req)
            elif poll == _LOST:
                self.recompute(req)
            elif poll == KVPoll.FAILED:
                self.fail_transfer(req)

    def poll_read(self, req: DecodeReq) -> int:
        """A read that is overdue may land at any time, so nothing can be computed in its place."""
        poll = self.receiver.poll(req)
        if poll == KVPoll.FAILED:
            return _LOST if self.receiver.is_settled(req) else KVPoll.FAILED
        return poll if poll == KVPoll.SUCCESS else _READING

    def recompute(self, req: DecodeReq) -> None:
        self.reach("lease_lost_and_recomputed", req.rid)
        self.receiver.cancel(req)
        self.recomputing[req.rid] = req
        req.kv_tokens = self.trusted_tokens(req)

    def trusted_tokens(self, req: DecodeReq) -> int:
        """Only what decode had before the read. The last token is always computed."""
        placement = self.kv.placement(req)
        return min(placement.held_pages * self.page_size, req.input_tokens - 1) if placement else 0

    async def next_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        if self.recomputing or self.__was_recomputing:
            # Only the step just before may stand in for a token, so learn them all.
            while self.in_flight:
                await self.finish_oldest()
            for req in self.running.values():
                req.next_input = req.last_token
            self.changed, self.__was_recomputing = True, bool(self.recomputing)
        if not self.recomputing:
            return await super().next_batch()
        req = next(iter(self.recomputing.values()))
        start = req.kv_tokens
        req.kv_tokens = min(req.input_tokens, start + self.__chunk_tokens)
        row = Row(req.rid, req.request, req.pages, start, req.kv_tokens - start)
        return Batch("prefill", [row]), [req]

    def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
        if flight.batch.kind != "prefill":
            super().finish(flight, output)
            return
        [req], [row] = flight.reqs, flight.batch.rows
        if row.samples_a_token and req.rid in self.recomputing:
            del self.recomputing[req.rid]
            assert req.slot is not None
            details, ended = output.details[0] if output.details else None, req.rid in output.ended
            first = Metadata(req.room, output.tokens[0], ended, req.cached_tokens, details)
            self.ports.transport.store_metadata(req.slot, first)
            self.commit(req)

    def cancel_transfer(self, req: DecodeReq) -> None:
        self.recomputing.pop(req.rid, None)
        super().cancel_transfer(req)

    def is_settled(self, req: DecodeReq) -> bool:
        return super().is_settled(req) and not self.is_in_flight(req)

    def needs(self, req: DecodeReq) -> str:
        if req.rid in self.recomputing:
            return f"to be recomputed; {req.kv_tokens} of {req.input_tokens} tokens were launched"
        return super().needs(req)
