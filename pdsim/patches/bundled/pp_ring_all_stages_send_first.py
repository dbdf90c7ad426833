"""Every pipeline stage sends before it receives, trusting a send to return at once.

Where a send waits for its receive, each stage waits for a neighbour that is also sending.
"""

from pdsim.patches import Patch, PipelineScheduler


class PpRingAllStagesSendFirst(Patch):
    class Stage(PipelineScheduler):
        def sends_first(self) -> bool:
            return True


PATCH = PpRingAllStagesSendFirst
