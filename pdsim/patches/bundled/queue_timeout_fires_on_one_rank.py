"""A time limit on the waiting queue, which each rank applies by its own clock, with no vote.

A request near its deadline leaves one rank's queue and stays in another's.
"""

from typing import Any

from pdsim.patches import Patch, Req, Scheduler, ns_from_s


class QueueTimeoutFiresOnOneRank(Patch):
    class EitherSide(Scheduler[Any]):
        def setup(self) -> None:
            super().setup()
            self.queued_ns: dict[int, int] = {}

        def move(self, req: Req, queue: str) -> None:
            self.queued_ns.pop(req.rid, None)
            if queue == f"{self.place.role}.waiting":
                self.queued_ns[req.rid] = self.now_ns
            super().move(req, queue)

        async def intake(self) -> None:
            await super().intake()
            limit_ns = ns_from_s(self.deployment.scenario.timeouts.waiting_s)
            for rid, since_ns in list(self.queued_ns.items()):
                if self.times_out(rid, "queue", since_ns, limit_ns):
                    self.fail(self.requests[rid], "failed", "timed out in the waiting queue")


PATCH = QueueTimeoutFiresOnOneRank
