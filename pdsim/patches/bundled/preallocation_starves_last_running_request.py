"""Retraction always keeps one request running, and then allocates for its next step.

Pages that wait for a transfer cannot be retracted, so that last request may find none free.
"""

from pdsim.patches import DecodeScheduler, Patch


class PreallocationStarvesLastRunningRequest(Patch):
    class Decode(DecodeScheduler):
        async def make_room(self) -> None:
            while not self.memory.step_fits() and (self.in_flight or len(self.running) > 1):
                if self.in_flight:
                    await self.finish_oldest()
                    self.changed = True
                else:
                    await self.retract(self.memory.pick_victim())
            if self.running:
                self.grow_survivors()

        def grow_survivors(self) -> None:
            self.memory.grow()


PATCH = PreallocationStarvesLastRunningRequest
