"""H2: decode collects no transfer while a request is retracted.

The retracted request waits for memory that those transfers hold, and their timers run only when
they are polled.
"""

from pdsim.patches import DecodeReq, DecodeScheduler, Patch


class TransfersUnpolledWhileRetracted(Patch):
    class Decode(DecodeScheduler):
        # SGLang never retracts its last running request; it dies there, which is a separate bug.
        # So that this patch shows one bug, the reference's repair of that one stays whole.
        emptied_the_batch = False

        async def retract(self, req: DecodeReq) -> None:
            await super().retract(req)
            self.emptied_the_batch = not self.running

        async def poll_transfer(self) -> None:
            if not self.retracted or self.emptied_the_batch:
                await super().poll_transfer()


PATCH = TransfersUnpolledWhileRetracted
