"""Where the engine asks a hybrid model's pools: admission, passes, transfer and retraction."""

from typing import Any

from msgspec.structs import replace

from pdsim.core.batch import Batch
from pdsim.core.pages import Pages
from pdsim.core.placement import Placement
from pdsim.core.ports import RankPorts
from pdsim.core.queues import PREFILL_WAITING
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Parts
from pdsim.engine.recompute import RecomputingScheduler
from pdsim.engine.req import DecodeReq, PrefillReq, Req
from pdsim.engine.scheduler import Scheduler
from pdsim.features.hybrid_memory import HybridMemory
from pdsim.features.memory import extras_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


class WithHybridMemory(Scheduler[Any]):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.hybrid = parts.make(HybridMemory, self)

    def screen(self, req: Any) -> str | None:
        return super().screen(req) or self.hybrid.never_fits(req)

    def launch(self, batch: Batch, reqs: list[Any]) -> None:
        hybrid = self.hybrid
        for req, row in zip(reqs, batch.rows, strict=True):
            extras, holding = extras_of(row), hybrid.holdings[req.rid]
            extras.window, extras.state = holding.window, holding.state
            if row.start < req.input_tokens:
                extras.copies += tuple(hybrid.copies_for(req, row))
        super().launch(batch, reqs)


class HybridPrompts(PrefillBatcher):
    def fits(self, req: PrefillReq, uncached_tokens: int) -> bool:
        if not _hybrid(self).has_room_for(req):
            self.on_full()
            return False
        return super().fits(req, uncached_tokens)

    def cache_computed(self, req: PrefillReq, tokens: int) -> None:
        super().cache_computed(req, tokens)
        hybrid = _hybrid(self)
        hybrid.drop_start(req)
        hybrid.keep_checkpoints(req, tokens)
        if tokens >= req.input_tokens:
            hybrid.shrink_window(req)
        self.scheduler.on_memory_freed()


class HybridSteps(DecodeMemory):
    def has_room_for(self, req: DecodeReq) -> bool:
        return _hybrid(self).has_room_for(req) and super().has_room_for(req)


class RecomputeFromTheStart(RecomputingScheduler):
    def trusted_tokens(self, req: DecodeReq) -> int:
        """Decode keeps no checkpoint of the state."""
        return 0


class HybridKV(KVMemory):
    def lock_prefix(self, req: Req, most_tokens: int) -> int:
        """Decode needs no checkpoint, since the window and the state always travel."""
        if req.queue == PREFILL_WAITING:
            most_tokens = _hybrid(self).usable_prefix(req, self.cached_tokens(req, most_tokens))
        return super().lock_prefix(req, most_tokens)

    def unlock_prefix(self, req: Req) -> None:
        super().unlock_prefix(req)
        _hybrid(self).drop_start(req)

    def take_row(self, req: Req) -> None:
        super().take_row(req)
        hybrid = _hybrid(self)
        hybrid.take(req)
        is_caching = not self.scheduler.deployment.scenario.prefill.disable_radix_cache
        if req.rid in hybrid.starts and is_caching:
            hybrid.plan_checkpoints(req)

    def release_pages(self, req: Req) -> None:
        super().release_pages(req)
        _hybrid(self).release(req)

    def saved_pages(self, req: Req) -> Pages:
        return super().saved_pages(req) + _hybrid(self).saved_pages(req)

    def placement(self, req: Req) -> Placement:
        tail = _hybrid(self).tail(req, req.input_tokens)
        return replace(super().placement(req) or Placement(), tail=tail)

    def flush(self) -> None:
        super().flush()
        _hybrid(self).flush()

    def holds(self, req: Req) -> str:
        holding, held = _hybrid(self).holdings.get(req.rid), super().holds(req)
        if holding:
            held += ", a window" * bool(holding.window) + ", a state" * bool(holding.state)
        return held


def _hybrid(part: Any) -> HybridMemory:
    hybrid: HybridMemory = part.scheduler.hybrid
    return hybrid


MIXINS = (WithHybridMemory, HybridPrompts, HybridSteps, RecomputeFromTheStart, HybridKV)
