"""H9: stage 0 ends a bootstrap on its own state, and later stages follow on theirs.

A stage that is behind fails an assertion. One that has timed out drops what the others run.
"""

from pdsim.patches import PREFILL_BOOTSTRAP, Ballot, KVPoll, Patch, PipelineScheduler, Turn, replace

_LEAVING = (KVPoll.WAITING_FOR_INPUT, KVPoll.FAILED)


class FirstStageDecidesBootstrapAlone(Patch):
    class Stage(PipelineScheduler):
        async def open_ballots(self) -> list[Ballot]:
            return [
                Ballot(queue, tuple(reqs))
                for queue, reqs in self.queues.items()
                if reqs and (reqs is self.inflight or reqs is self.quarantine)
            ]

        async def take_in(self, turn: Turn) -> Turn:
            turn = await super().take_in(turn)
            if self.place.pp_rank:
                reqs = [
                    self.bootstrap[rid]
                    for verdict in turn.verdicts
                    if verdict.queue == PREFILL_BOOTSTRAP
                    for rid in verdict.rids
                    if rid in self.bootstrap
                ]
            else:
                reqs = await self.nominate() if self.bootstrap else []
            polls = await self.vote("bootstrap", reqs, self.sender.poll) if reqs else []
            leaving = {r.rid: poll for r, poll in zip(reqs, polls, strict=True) if poll in _LEAVING}
            if self.place.pp_rank:
                assert len(leaving) == len(reqs), "this stage is still bootstrapping"
            verdicts = [each for each in turn.verdicts if each.queue != PREFILL_BOOTSTRAP]
            verdicts.append(Ballot(PREFILL_BOOTSTRAP, tuple(leaving), tuple(leaving.values())))
            return replace(turn, verdicts=verdicts)


PATCH = FirstStageDecidesBootstrapAlone
