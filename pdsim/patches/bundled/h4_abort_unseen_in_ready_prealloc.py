"""H4: an abort in prealloc is left for the next poll, which never comes once all are ready.

The request keeps its place, and in its turn is given memory and sent to prefill.
"""

from pdsim.patches import DECODE_PREALLOC, DecodeReq, DecodeScheduler, KVPoll, KVReceiver, Patch


class AbortUnseenInReadyPrealloc(Patch):
    class Decode(DecodeScheduler):
        receiver: KVReceiver

        def abort(self, req: DecodeReq) -> None:
            if req.queue == DECODE_PREALLOC:
                self.receiver.fail(self.receiver.transfers[req.room], "aborted")
            else:
                super().abort(req)

        async def poll_handshakes(self) -> None:
            """The whole queue, but the loop calls this only while some entry is not ready."""
            reqs = list(self.prealloc.values())
            polls = await self.vote("prealloc", reqs, self.receiver.poll)
            for req, poll in zip(reqs, polls, strict=True):
                if poll == KVPoll.FAILED:
                    self.fail_transfer(req)
                elif poll == KVPoll.WAITING_FOR_INPUT:
                    self.handshaking.pop(req.rid, None)


PATCH = AbortUnseenInReadyPrealloc
