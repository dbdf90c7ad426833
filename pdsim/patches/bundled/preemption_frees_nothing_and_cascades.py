"""A victim with a step in flight frees nothing yet, so the loop goes on to take the next one too.

The whole batch is retracted where one request would do, and most of it comes straight back.
"""

from pdsim.patches import (
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DecodeReq,
    DecodeScheduler,
    Flight,
    Output,
    Patch,
)


class PreemptionFreesNothingAndCascades(Patch):
    class Decode(DecodeScheduler):
        async def make_room(self) -> None:
            while self.running and not self.memory.step_fits():
                victim = self.memory.pick_victim()
                if self.is_in_flight(victim):
                    self.move(victim, DECODE_RETRACTED)  # its pages go once the step is over
                elif self.finishing:
                    await self.finish_oldest()
                    self.changed = True
                else:
                    await self.retract(victim)
            if self.running:
                self.memory.grow()

        def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
            victims = [req for req in flight.reqs if req.rid in self.retracted]
            for req in victims:  # the step's token still counts
                self.move(req, DECODE_RUNNING)
            super().finish(flight, output)
            for req in victims:
                if req.rid in self.running and req.kv_tokens >= req.final_kv_tokens:
                    self.complete(req)
                elif req.rid in self.running:
                    self.move(req, DECODE_RETRACTED)

        async def resume(self) -> None:
            for req in [req for req in self.retracted.values() if req.pages]:
                await self.retract(req)
            await super().resume()


PATCH = PreemptionFreesNothingAndCascades
