"""LoRA: a rank has a few slots for adapters, and a batch can use only what is in them."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from pdsim.core.batch import Batch
from pdsim.core.events import Counted
from pdsim.core.ports import RankPorts
from pdsim.core.queues import DECODE_RUNNING, PREFILL_FORWARD
from pdsim.core.request import Spans
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part, Parts
from pdsim.engine.req import DecodeReq, PrefillReq, Req
from pdsim.engine.scheduler import Scheduler
from pdsim.features.memory import extras_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

R = TypeVar("R", bound=Req)


class Adapters(Part):
    """Adapter 0 is the base model, which takes a slot like any other."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        keys = scheduler.deployment.scenario.lora
        assert keys
        self.scheduler = scheduler
        self.slot_count = keys.max_loras_per_batch
        self.pinned = frozenset(range(1, keys.pinned + 1))
        self.loaded: OrderedDict[int, int] = OrderedDict()  # its slot; least recently used first

    def can_share_a_batch(self, adapters: Collection[int]) -> bool:
        """A pinned adapter keeps its slot even while no request uses it."""
        return len(self.pinned.union(adapters)) <= self.slot_count

    def those_that_fit(self, reqs: Iterable[R], beside: Iterable[Req]) -> Iterator[R]:
        """In order, passing over any whose adapter would be one too many."""
        adapters = {req.request.adapter for req in beside}
        for req in reqs:
            adapter = req.request.adapter
            if adapter in adapters or self.can_share_a_batch({*adapters, adapter}):
                adapters.add(adapter)
                yield req
                continue
            if not req.refusal:
                self.scheduler.reach("adapter_slots_full", req.rid)
            self.scheduler.refuse(req, "a slot for adapter {}", adapter)

    def load(self, adapter: int, in_batch: Collection[int]) -> int:
        """Gives the slot. The copy is on the stream, so a pass before it keeps its weights."""
        slot = len(self.loaded)
        if slot == self.slot_count:
            self.scheduler.reach("adapter_evicted")
            slot = self.loaded.pop(self.pick_adapter_to_evict(in_batch))
        self.loaded[adapter] = slot
        return slot

    def pick_adapter_to_evict(self, in_batch: Collection[int]) -> int:
        spare = [each for each in self.loaded if each not in in_batch and each not in self.pinned]
        if not spare:
            raise RuntimeError("every adapter slot is pinned or in the batch")
        return spare[0]


class WithAdapters(Scheduler[Any]):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.adapters = parts.make(Adapters, self)

    def launch(self, batch: Batch, reqs: list[Any]) -> None:
        adapters, in_batch = self.adapters, {row.request.adapter for row in batch.rows}
        for row in batch.rows:
            extras, adapter = extras_of(row), row.request.adapter
            if adapter not in adapters.loaded:
                adapters.load(adapter, in_batch)
                extras.loads_adapter = True
                if self.is_leader and adapter:
                    self.emit(Counted("adapter_loads"))
            adapters.loaded.move_to_end(adapter)
            extras.adapter_slot = adapters.loaded[adapter]
        super().launch(batch, reqs)


class PromptsByAdapter(PrefillBatcher):
    def order_waiting(self) -> Iterable[PrefillReq]:
        scheduler: Any = self.scheduler
        # A colocated rank's prompts go on to join its running batch.
        beside = _admitted(scheduler) if DECODE_RUNNING in scheduler.queues else [self.resumed]
        adapters: Adapters = scheduler.adapters
        return adapters.those_that_fit(super().order_waiting(), filter(None, beside))


class StepsByAdapter(DecodeScheduler):
    adapters: Adapters

    def order_joining(self) -> Iterable[DecodeReq]:
        return self.adapters.those_that_fit(super().order_joining(), _admitted(self))


class CacheByAdapter(KVMemory):
    def cache_key(self, req: Req) -> Spans:
        return req.request.adapted_spans()


def _admitted(scheduler: Scheduler[Any]) -> Iterable[Any]:
    queues = scheduler.queues
    return chain(queues[DECODE_RUNNING].values(), queues.get(PREFILL_FORWARD, {}).values())


MIXINS = (WithAdapters, PromptsByAdapter, StepsByAdapter, CacheByAdapter)
