"""Priorities: the more urgent request goes first in every queue, and may preempt running ones."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

from pdsim.core.batch import Batch
from pdsim.core.events import Counted
from pdsim.core.ports import RankPorts
from pdsim.core.queues import DECODE_PREALLOC, DECODE_RETRACTED, DECODE_RUNNING, PREFILL_WAITING
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.colocated.scheduler import ColocatedScheduler
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.parts import Part, Parts
from pdsim.engine.req import DecodeReq, PrefillReq, Req
from pdsim.engine.scheduler import Scheduler
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

R = TypeVar("R", bound=Req)

_LINES = (PREFILL_WAITING, DECODE_PREALLOC)  # the queues that grow under overload


class Priorities(Part):
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        keys = scheduler.deployment.scenario.priority
        assert keys
        self.scheduler = scheduler
        self.preemption_threshold = keys.preemption_threshold

    def by_urgency(self, reqs: Iterable[R]) -> list[R]:
        """Equals keep their order."""
        return sorted(reqs, key=lambda req: -req.request.priority)

    def in_line(self, queue: str) -> Iterable[Any]:
        return self.by_urgency(self.scheduler.queues[queue].values())

    def on_move(self, req: Req, queue: str) -> None:
        if req.queue in _LINES:
            ahead = next(iter(self.scheduler.queues[req.queue].values()), req)
            if ahead.request.priority < req.request.priority:
                self.scheduler.reach("priority_overtook", req.rid)

    def outranks(self, req: Req, other: Req) -> bool:
        """Whether it may take the other's memory."""
        return req.request.priority - other.request.priority > self.preemption_threshold

    def may_pass_retracted(self, req: Req) -> bool:
        retracted = self.scheduler.queues.get(DECODE_RETRACTED, {}).values()
        return all(self.outranks(req, other) for other in retracted)

    def victims_for(self, req: Req, lacking_tokens: int) -> list[DecodeReq]:
        """None at all, if even together they would not free enough."""
        running: Iterable[DecodeReq] = self.scheduler.queues[DECODE_RUNNING].values()
        victims = [other for other in running if self.outranks(req, other)]
        return victims if sum([each.kv_tokens for each in victims]) >= lacking_tokens else []


class IndexedPriorities(Priorities):
    """It need not sort a long queue for each use. A patch could change one behind its back."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.__lines: dict[str, dict[int, OrderedDict[int, Req]]] = {
            queue: defaultdict(OrderedDict) for queue in _LINES
        }

    def in_line(self, queue: str) -> Iterable[Any]:
        lines = self.__lines[queue]
        return chain.from_iterable([lines[each].values() for each in sorted(lines, reverse=True)])

    def on_move(self, req: Req, queue: str) -> None:
        super().on_move(req, queue)
        priority = req.request.priority
        if lines := self.__lines.get(req.queue):
            del lines[priority][req.rid]
            if not lines[priority]:
                del lines[priority]
        if queue in _LINES:
            self.__lines[queue][priority][req.rid] = req


class WithPriorities(Scheduler[Any]):
    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.priorities = parts.make(Priorities if parts.mixins else IndexedPriorities, self)

    def move(self, req: Any, queue: str) -> None:
        self.priorities.on_move(req, queue)
        super().move(req, queue)


class UrgentPromptsFirst(PrefillBatcher):
    def order_waiting(self) -> Iterable[PrefillReq]:
        priorities = _priorities(self.scheduler)
        return filter(priorities.may_pass_retracted, priorities.in_line(PREFILL_WAITING))


class UrgentRequestsFirst(DecodeScheduler):
    priorities: Priorities

    def may_admit(self) -> bool:
        return not self.retracted or self.most_urgent() is not None

    def next_to_admit(self) -> DecodeReq | None:
        in_line = self.priorities.in_line(DECODE_PREALLOC)
        return self.first_of(req for req in in_line if req.rid not in self.handshaking)

    def most_urgent(self) -> DecodeReq | None:
        """The next request to be given memory, unless one that was retracted comes before it."""
        return self.next_to_admit()

    def first_of(self, in_line: Iterable[DecodeReq]) -> DecodeReq | None:
        first = next(iter(in_line), None)
        return first if first and self.priorities.may_pass_retracted(first) else None

    def order_retracted(self) -> Iterable[DecodeReq]:
        return [] if self.most_urgent() else self.priorities.by_urgency(super().order_retracted())

    def order_joining(self) -> Iterable[DecodeReq]:
        return self.priorities.by_urgency(super().order_joining())

    async def preallocate(self) -> None:
        await super().preallocate()
        memory = self.memory
        while (req := self.next_to_admit()) and self.kv.slots.free:
            lacking = memory.admission_charge(req) - memory.resume_budget()
            is_short = lacking > 0 or not memory.has_room_for(req)
            if not is_short or not await self.preempt_for(req, lacking):
                return
            await super().preallocate()

    async def preempt_for(self, req: DecodeReq, lacking_tokens: int) -> bool:
        """Whether it changed anything. A victim's KV must be whole before it is copied."""
        if not self.priorities.victims_for(req, lacking_tokens):
            return False
        self.changed = True
        if self.in_flight:
            await self.finish_oldest()
            return True
        victim = self.memory.pick_victim()
        self.reach("priority_preempted", victim.rid)
        if self.is_leader:
            self.emit(Counted("preemptions"))
        await self.retract(victim)
        return True


class UrgentFirstWhenColocated(UrgentRequestsFirst, ColocatedScheduler):
    def most_urgent(self) -> DecodeReq | None:
        return self.first_of(self.priorities.in_line(PREFILL_WAITING))

    def enqueue(self, req: DecodeReq) -> None:
        super().enqueue(req)
        if self.most_urgent() is req:
            self.batcher.is_full = False  # that was said of another

    async def next_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
        while self.batcher.is_full and (req := self.most_urgent()):
            lacking = req.input_tokens - self.memory.free_tokens()
            if not await self.preempt_for(req, lacking):
                break
        return await super().next_batch()


class LeastUrgentVictim(DecodeMemory):
    def victims(self) -> Iterable[DecodeReq]:
        reqs = list(super().victims())
        least = min([req.request.priority for req in reqs])
        return [req for req in reqs if req.request.priority == least]


def _priorities(scheduler: Any) -> Priorities:
    priorities: Priorities = scheduler.priorities
    return priorities


MIXINS = (
    WithPriorities,
    UrgentPromptsFirst,
    UrgentFirstWhenColocated,
    UrgentRequestsFirst,
    LeastUrgentVictim,
)
