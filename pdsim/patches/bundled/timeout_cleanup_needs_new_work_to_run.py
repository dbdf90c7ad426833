"""Prefill reclaims abandoned transfers only as part of sending a newly computed request.

Once they fill the pool nothing can be computed, so nothing is ever reclaimed.
"""

from pdsim.patches import Patch, PrefillScheduler


class TimeoutCleanupNeedsNewWorkToRun(Patch):
    class Prefill(PrefillScheduler):
        async def poll_quarantine(self) -> None:
            """Not in every iteration."""

        async def finish_oldest(self) -> None:
            await super().finish_oldest()
            if self.quarantine:
                await super().poll_quarantine()


PATCH = TimeoutCleanupNeedsNewWorkToRun
