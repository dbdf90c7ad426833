"""Pipeline-parallel prefill: the stages form a ring, and pass one `Turn` round it.

Stage 0 decides. Each later stage does the same things in the same order, one turn later, so all
hold the same queues. What only a stage knows goes on a ballot, which stage 0 opens, every stage
lowers, and the last hands back to stage 0 as a verdict. Nobody polls again to apply a verdict.
"""

from collections.abc import Callable

from msgspec.structs import replace

from pdsim.core.batch import Output, Turn
from pdsim.core.messages import Ballot
from pdsim.core.ports import RankPorts
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_INFLIGHT, PREFILL_QUARANTINE
from pdsim.engine.parts import Parts
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.req import PrefillReq
from pdsim.engine.scheduler import R
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class PipelineScheduler(PrefillScheduler):
    """It takes the same steps as the other loops, so that a patch of one applies here too."""

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.__incoming = self.__outgoing = Turn()
        self.__output: Output | None = None
        self.__uncast: dict[str, Ballot] = {}  # by queue
        self.__cast: list[Ballot] = []

    async def run(self) -> None:
        await self.ports.routes.register()
        while True:
            await self.intake()
            self.__output = None
            launched = await self.schedule()
            ballots = await self.cast_ballots(self.__incoming.ballots)
            self.__outgoing = self.pass_on(self.__incoming, ballots, self.__output)
            await self.rest(launched)

    async def intake(self) -> None:
        turn = self.__incoming = await self.take_in(await self.exchange(self.__outgoing))
        for message in turn.messages:
            await self.handle(message)
        for verdict in turn.verdicts:
            self.apply_verdict(verdict)
        if turn.sampled:
            await self.finish_oldest()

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
        reqs, polls = self.still_standing(verdict, self.queues[verdict.queue])
        if verdict.queue == PREFILL_BOOTSTRAP:
            self.apply_bootstrap(reqs, polls)
        elif verdict.queue == PREFILL_INFLIGHT:
            self.apply_inflight(reqs, polls)
        else:
            self.apply_quarantine(reqs, polls)

    def still_standing(self, verdict: Ballot, queue: dict[int, R]) -> tuple[list[R], list[int]]:
        """A verdict is a ring's length old: some of its requests have left the queue since."""
        reqs = [queue[rid] for rid in verdict.rids if rid in queue]
        pairs = zip(verdict.rids, verdict.polls, strict=True)
        return reqs, [poll for rid, poll in pairs if rid in queue]

    async def schedule(self) -> bool:
        batch, reqs = await self.next_batch()
        if batch is None:
            return False
        self.launch(replace(batch, hidden=self.__incoming.hidden), reqs)
        self.__output = await self.in_flight[-1].forward
        return True

    async def finish_oldest(self) -> None:
        """Only when its tokens have come round from the last stage."""
        if sampled := self.__incoming.sampled:
            self.finish(self.in_flight.popleft(), sampled)

    async def cast_ballots(self, incoming: list[Ballot]) -> list[Ballot]:
        """A ballot that this stage does not poll for goes no further."""
        ballots = incoming if self.place.pp_rank else await self.open_ballots()
        self.__uncast, self.__cast = {ballot.queue: ballot for ballot in ballots}, []
        await self.poll_queues()
        return self.__cast  # the list itself, since a patch may poll as late as `rest`

    async def poll_bootstrap(self) -> None:
        await self.cast_ballot(PREFILL_BOOTSTRAP, self.bootstrap, self.sender.poll)

    async def poll_inflight(self) -> None:
        await self.cast_ballot(PREFILL_INFLIGHT, self.inflight, self.sender.poll)

    async def poll_quarantine(self) -> None:
        await self.cast_ballot(PREFILL_QUARANTINE, self.quarantine, self.poll_settled)

    async def cast_ballot(
        self, queue: str, reqs: dict[int, PrefillReq], poll: Callable[[PrefillReq], int]
    ) -> None:
        if ballot := self.__uncast.pop(queue, None):
            polls = await self.vote(queue, [reqs[rid] for rid in ballot.rids], poll)
            if ballot.polls:
                polls = list(map(min, polls, ballot.polls))
            self.__cast.append(Ballot(queue, ballot.rids, tuple(polls)))

    async def open_ballots(self) -> list[Ballot]:
        nominated = await self.nominate() if self.bootstrap else []
        ballots = (
            Ballot(PREFILL_BOOTSTRAP, tuple(req.rid for req in nominated)),
            Ballot(PREFILL_INFLIGHT, tuple(self.inflight)),
            Ballot(PREFILL_QUARANTINE, tuple(self.quarantine)),
        )
        return [ballot for ballot in ballots if ballot.rids]

    def pass_on(self, turn: Turn, ballots: list[Ballot], output: Output | None) -> Turn:
        if self.place.is_last_stage:
            return Turn(ballots=ballots, sampled=output)
        return replace(turn, ballots=ballots, hidden=output.hidden if output else b"")
