"""Planted bugs, one for each kind of finding that real processes must give."""

from pdsim.core.messages import KVPoll
from pdsim.patches import DecodeScheduler, Patch, PipelineScheduler, Router


class VotesAlone(Patch):
    """Rank 1 leaves out a vote, so it meets rank 0 in another collective."""

    class Decode(DecodeScheduler):
        async def vote(self, tag, reqs, poll):
            if tag == "transfer" and self.place.rank == 1:
                return [KVPoll.TRANSFERRING] * len(reqs)
            return await super().vote(tag, reqs, poll)


class VotesOnOtherRequests(Patch):
    class Decode(DecodeScheduler):
        async def vote(self, tag, reqs, poll):
            rids = [req.rid + self.place.rank for req in reqs]
            return await self.ports.attn_tp.all_reduce_min(tag, list(map(poll, reqs)), rids)


class VotesAtOtherLength(Patch):
    class Decode(DecodeScheduler):
        async def vote(self, tag, reqs, poll):
            votes = [*map(poll, reqs)] + [0] * 5000 * self.place.rank
            return await self.ports.attn_tp.all_reduce_min(tag, votes, ())


class LaunchesAnotherBatch(Patch):
    class Decode(DecodeScheduler):
        def launch(self, batch, reqs):
            if self.place.rank == 1:
                batch.rows.append(batch.rows[0])
            super().launch(batch, reqs)


class SkipsAForwardPass(Patch):
    """Rank 0 waits in the forward pass, and rank 1 in the next broadcast."""

    class Decode(DecodeScheduler):
        async def schedule(self):
            return False if self.place.rank == 1 else await super().schedule()


class BothStagesReceive(Patch):
    class Prefill(PipelineScheduler):
        async def run(self):
            await self.ports.pp.recv(1 - self.place.pp_rank)


class TakesALockTwice(Patch):
    class Decode(DecodeScheduler):
        async def finish_oldest(self):
            lock = self.host.lock("table")
            await lock.acquire()
            await lock.acquire()


class NeverAdmits(Patch):
    class Decode(DecodeScheduler):
        async def poll_queues(self):
            pass


class KeepsItsSlot(Patch):
    class Decode(DecodeScheduler):
        def release_slot(self, req):
            pass


class ReadsTheWrongPages(Patch):
    class Decode(DecodeScheduler):
        async def admit(self, req):
            await super().admit(req)
            self.pages.give(req.rid, self.swap_pages(req))

        def swap_pages(self, req):
            written, req.pages = req.pages, ()
            req.kv_tokens = 0
            self.memory.allocate(req, req.input_tokens)
            req.kv_tokens = req.input_tokens
            return written


class Raises(Patch):
    class Decode(DecodeScheduler):
        def commit(self, req):
            raise KeyError("planted")


class NeverYields(Patch):
    class Decode(DecodeScheduler):
        def commit(self, req):
            while True:
                pass


class RouterNeverYields(Patch):
    class Stuck(Router):
        def dispatch(self, rid, request):
            while True:
                pass
