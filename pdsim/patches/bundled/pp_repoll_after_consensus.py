"""Each pipeline stage polls its own room again when it applies the agreed bootstrap verdict.

Stages apply it a turn apart. If decode gives up in between, one runs the request and the next
drops it.
"""

from pdsim.patches import PREFILL_BOOTSTRAP, Ballot, Patch, PipelineScheduler, replace


class PpRepollAfterConsensus(Patch):
    class Stage(PipelineScheduler):
        def apply_verdict(self, verdict: Ballot) -> None:
            if verdict.queue == PREFILL_BOOTSTRAP:
                polls = tuple(map(self.poll_again, verdict.rids, verdict.polls))
                verdict = replace(verdict, polls=polls)
            super().apply_verdict(verdict)

        def poll_again(self, rid: int, agreed: int) -> int:
            req = self.bootstrap.get(rid)
            return min(agreed, self.sender.poll(req)) if req else agreed


PATCH = PpRepollAfterConsensus
