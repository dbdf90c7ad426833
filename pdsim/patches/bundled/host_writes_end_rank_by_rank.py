"""Each rank retires its own finished copies, and one with none left skips the vote on them."""

from pdsim.patches import HostTier, Patch


class HostWritesEndRankByRank(Patch):
    class Tier(HostTier):
        async def poll_writes(self) -> None:
            reqs = [write.req for write in self.writes.values()]
            self.apply_writes(reqs, [self.poll_write(req) for req in reqs])
            await super().poll_writes()


PATCH = HostWritesEndRankByRank
