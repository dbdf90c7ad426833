"""An idle rank parks until it has news, and promises the world that it would miss nothing."""

from typing import Any

from pdsim.core.batch import Horizon, MultiStepOutput
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.scheduler import Scheduler


class Parking(Scheduler[Any]):
    """An iteration that changed nothing shows that the next would change nothing either.

    The other shortcuts also skip iterations that do something. Nothing is known of what a patch's
    piece does, so they are not taken after an iteration in which one ran.
    """

    async def rest(self, launched: bool) -> None:
        self.check_invariants()
        quiet, horizon = not self.changed, None
        if patched := self.piece_calls.recent:
            patched.clear()
            quiet = quiet and not launched
        else:
            quiet = quiet or self.is_caught_up()
            if quiet and launched:
                horizon = self.horizon()
                quiet = horizon is not None
        deadline_ns, self.deadline_ns, self.changed = self.deadline_ns, None, False
        if stepped := await self.host.rest(quiet, deadline_ns, horizon):
            self.catch_up(stepped)

    def is_caught_up(self) -> bool:
        """Whether this iteration's changes left the next nothing to do."""
        return False

    def horizon(self) -> Horizon | None:
        """How often the step just launched could be repeated, with nothing else changing."""
        return None

    def catch_up(self, stepped: MultiStepOutput) -> None:
        """Account for the steps that the world ran on its own."""


class PipelineParking(PipelineScheduler):
    __quiet_turns = 0

    async def rest(self, launched: bool) -> None:
        """News takes one lap to be voted on and another to be applied; park only after both."""
        self.__quiet_turns = 0 if self.changed or self.in_flight else self.__quiet_turns + 1
        await super().rest(launched=self.__quiet_turns <= self.ports.pp.size)
