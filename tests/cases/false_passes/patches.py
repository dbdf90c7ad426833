"""Patches whose effect commit 554fb80 misses or garbles. README.md has the commands."""

from msgspec.structs import replace
from pdsim.batch import Batch

from pdsim.patches import (
    DecodeMemory,
    DecodeScheduler,
    Patch,
    PipelineScheduler,
    PrefillBatcher,
    PrefillScheduler,
)


class RaisesInPipeline(Patch):
    class Stage(PipelineScheduler):
        def sends_first(self, *args):
            raise RuntimeError("reached")


class RaisesOnLongPrompt(Patch):
    class Batcher(PrefillBatcher):
        def order_waiting(self):
            waiting = list(super().order_waiting())
            if any(req.input_tokens > 512 for req in waiting):
                raise RuntimeError("reached")
            return waiting


class RaisesOnPoll(Patch):
    class Prefill(PrefillScheduler):
        async def poll_inflight(self):
            raise RuntimeError("reached")


class RaisesOnVictim(Patch):
    class Memory(DecodeMemory):
        def pick_victim(self):
            raise RuntimeError("reached")


class SameVictim(Patch):
    class Memory(DecodeMemory):
        def pick_victim(self):
            return super().pick_victim()


class LimitA(Patch):
    class Decode(DecodeScheduler):
        def _limit(self):
            return "A"

        def commit(self, req):
            assert self._limit() == "A"
            super().commit(req)


class LimitB(Patch):
    class Decode(DecodeScheduler):
        def _limit(self):
            return "B"

        def join(self, req):
            assert self._limit() == "B"
            super().join(req)


class WideDecodeRows(Patch):
    class Decode(DecodeScheduler):
        def next_step(self):
            batch, reqs = super().next_step()
            return batch and Batch("decode", [replace(row, count=5000) for row in batch.rows]), reqs


class Empty(Patch):
    class Decode(DecodeScheduler):
        def setup(self):
            super().setup()
