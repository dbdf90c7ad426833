"""Pipeline-parallel prefill: the stages form a ring, and pass one `Turn` round it.

Stage 0 decides. Each later stage does the same things in the same order, one turn later, so all
hold the same queues. What only a stage knows goes on a ballot, which stage 0 opens, every stage
lowers, and the last hands back to stage 0 as a verdict. Nobody polls again to apply a verdict.
"""

from collections.abc import Callable

from msgspec.structs import replace

from pdsim.core.batch import Output, Turn
from pdsim.core.messages import Ballot
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_INFLIGHT, PREFILL_QUARANTINE
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.req import PrefillReq


class PipelineScheduler(PrefillScheduler):
    _quiet_turns = 0

    async def run(self) -> None:
        await self.ports.routes.register()
        outgoing = Turn()
        while True:
            turn = await self.exchange(outgoing)
            turn = await self.take_in(turn)
            for message in turn.messages:
                await self.handle(message)
            for verdict in turn.verdicts:
                self.apply_verdict(verdict)
            if turn.sampled:
                self.finish(self.in_flight.popleft(), turn.sampled)
            output = await self.run_stage(turn.hidden)
            outgoing = self.pass_on(turn, await self.cast_ballots(turn.ballots), output)
            await self.rest_in_ring()

    async def exchange(self, outgoing: Turn) -> Turn:
        """A send may block until it is received, so not every stage may send first."""
        ring = self.ports.pp
        following, previous = (ring.rank + 1) % ring.size, (ring.rank - 1) % ring.size
        if self.sends_first():
            await ring.send(following, outgoing)
            return await ring.recv(previous)
        incoming = await ring.recv(previous)
        await ring.send(following, outgoing)
        return incoming

    def sends_first(self) -> bool:
        return self.place.pp_rank % 2 == 0

    async def take_in(self, turn: Turn) -> Turn:
        messages = self.read_inbox()
        self.sender.expire_orphans()
        if self.place.pp_rank:
            return turn
        return Turn(await self.share(messages), verdicts=turn.ballots, sampled=turn.sampled)

    def apply_verdict(self, verdict: Ballot) -> None:
        """A verdict is a ring's length old: some of its requests have left the queue since."""
        queue = self.queues[verdict.queue]
        reqs = [queue[rid] for rid in verdict.rids if rid in queue]
        polls = [
            poll for rid, poll in zip(verdict.rids, verdict.polls, strict=True) if rid in queue
        ]
        if verdict.queue == PREFILL_BOOTSTRAP:
            self.apply_bootstrap(reqs, polls)
        elif verdict.queue == PREFILL_INFLIGHT:
            self.apply_inflight(reqs, polls)
        else:
            self.apply_quarantine(reqs, polls)

    async def run_stage(self, hidden: bytes) -> Output | None:
        batch, reqs = await self.next_batch()
        if batch is None:
            return None
        self.launch(replace(batch, hidden=hidden), reqs)
        return await self.in_flight[-1].forward

    async def cast_ballots(self, incoming: list[Ballot]) -> list[Ballot]:
        ballots = []
        for ballot in incoming if self.place.pp_rank else await self.open_ballots():
            reqs = [self.queues[ballot.queue][rid] for rid in ballot.rids]
            polls = await self.vote(ballot.queue, reqs, self.poll_for(ballot.queue))
            if ballot.polls:
                polls = list(map(min, polls, ballot.polls))
            ballots.append(Ballot(ballot.queue, ballot.rids, tuple(polls)))
        return ballots

    async def open_ballots(self) -> list[Ballot]:
        nominated = await self.nominate() if self.bootstrap else []
        ballots = (
            Ballot(PREFILL_BOOTSTRAP, tuple(req.rid for req in nominated)),
            Ballot(PREFILL_INFLIGHT, tuple(self.inflight)),
            Ballot(PREFILL_QUARANTINE, tuple(self.quarantine)),
        )
        return [ballot for ballot in ballots if ballot.rids]

    def poll_for(self, queue: str) -> Callable[[PrefillReq], int]:
        return self.poll_settled if queue == PREFILL_QUARANTINE else self.sender.poll

    def pass_on(self, turn: Turn, ballots: list[Ballot], output: Output | None) -> Turn:
        if self.place.is_last_stage:
            return Turn(ballots=ballots, sampled=output)
        return replace(turn, ballots=ballots, hidden=output.hidden if output else b"")

    async def rest_in_ring(self) -> None:
        """News takes one lap to be voted on and another to be applied; park only after both."""
        self._quiet_turns = 0 if self.changed or self.in_flight else self._quiet_turns + 1
        await self.rest(launched=self._quiet_turns <= self.ports.pp.size)
