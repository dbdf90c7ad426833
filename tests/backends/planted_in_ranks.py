"""Bugs below the ports, which only real ranks can have. They spoil the process that loads them."""

import os
import sys

from pdsim.patches import DecodeScheduler, Patch

if "pdsim_backends.worker.main" in sys.modules:  # a rank, and not the launcher
    os.environ["PDSIM_ALL_REDUCE_TIMEOUT_S"] = "5"


class SkipsItsAllReduces(Patch):
    class Decode(DecodeScheduler):
        async def run(self):
            if self.place.rank == 1:
                from pdsim_backends.groups.reducers.shm import ShmReducer

                ShmReducer.sum = lambda self, tensor, timeout_s: tensor
            await super().run()


class SkipsItsReplays(Patch):
    """So rank 0 waits inside a CUDA graph, where no launch can raise."""

    class Decode(DecodeScheduler):
        async def run(self):
            if self.place.rank == 1:
                import torch

                torch.cuda.CUDAGraph.replay = lambda self: None
            await super().run()
