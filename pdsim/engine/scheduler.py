"""What a prefill rank and a decode rank have in common: the loops, intake, votes and rest."""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.batch import Batch, Output
from pdsim.core.events import AbortSeen, Launched, Moved, Reached, TimedOut, Violated
from pdsim.core.findings import Stuck, Verdict
from pdsim.core.messages import (
    Abort,
    Control,
    ControlDone,
    Generate,
    Inquire,
    KVPoll,
    LegEnded,
    Message,
    Note,
    Outcome,
)
from pdsim.core.points import FAULT_POINT, NOTE
from pdsim.core.ports import RankPorts
from pdsim.core.request import rid_label
from pdsim.engine.courier import Courier
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part, Parts
from pdsim.engine.pools import PagePool
from pdsim.engine.req import Req
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

R = TypeVar("R", bound=Req)

_FOR_THE_GROUP = (Generate, Abort, Inquire, Control)


class Flight(Struct, Generic[R], eq=False):
    """A batch that has been launched, and whose result has yet to be handled."""

    batch: Batch
    reqs: list[R]
    forward: Awaitable[Output]


class Scheduler(Part, Generic[R]):
    """The ranks of an attention group keep identical queues, because they change them only on
    what was broadcast or voted on. Anything that a rank alone knows must go through `vote`.
    """

    # CPython reads an object's attributes slowly once more than 30 of them are outside slots.
    __slots__ = (
        "changed",
        "deadline_ns",
        "emit",
        "host",
        "in_flight",
        "kv",
        "now_ns",
        "ports",
        "queues",
    )
    request_tables: ClassVar[tuple[str, ...]] = ("requests", "queues")

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        self.deployment = deployment
        self.place = place
        self.ports = ports
        self.host = ports.host
        self.emit = ports.emit
        self.is_leader = place.is_leader
        self.overlap = not deployment.scenario.side(place.role).disable_overlap_schedule
        self.page_size = deployment.scenario.page_size
        self.capacity = deployment.capacities[place.role]
        self.pool_tokens = self.capacity.pages * self.page_size
        self.courier = parts.make(Courier, ports)
        self.requests: dict[int, R] = {}
        self.queues: dict[str, dict[int, R]] = {}
        for queue in deployment.life_cycle.queues:
            if queue.leads_to and (queue.role == place.role or deployment.scenario.colocated):
                self.add_queue(queue.name, queue.is_unbounded)
        self.kv = parts.make(KVMemory, self)
        self.in_flight: deque[Flight[R]] = deque()
        self.quarantine = self.queues[f"{place.role}.quarantine"]
        self.now_ns = 0  # read before the inbox, so that no timer outruns a message
        self.changed = False  # in this iteration; until it is False the rank does not park
        self.deadline_ns: int | None = None
        self.__quarantine_name, self.__done_name = f"{place.role}.quarantine", f"{place.role}.done"

    def make_page_pool(self) -> PagePool:
        capacity = self.capacity
        return PagePool("pages", capacity.pages, self.emit, room=capacity.page_numbers)

    # The loops

    async def run(self) -> None:
        await (self.overlap_loop() if self.overlap else self.normal_loop())

    async def normal_loop(self) -> None:
        while True:
            await self.intake()
            await self.poll_queues()
            launched = await self.schedule()
            if launched:
                await self.finish_oldest()
            await self.rest(launched)

    async def overlap_loop(self) -> None:
        while True:
            await self.intake()
            await self.poll_queues()
            launched = await self.schedule()
            if len(self.in_flight) > launched:
                await self.finish_oldest()
            await self.rest(launched)

    # Intake

    async def intake(self) -> None:
        messages = self.read_inbox()
        if self.ports.tp.size > 1:
            messages = await self.share(messages)
        for message in messages:
            await self.handle(message)

    def read_inbox(self) -> list[Message]:
        """Act on what is for this rank alone, and return what is for the whole group."""
        self.now_ns = self.host.now_ns()
        shared: list[Message] = []
        for message in self.ports.mailbox.drain():
            self.changed = True
            if isinstance(message, _FOR_THE_GROUP):
                shared.append(message)
            elif isinstance(message, Note):
                self.reach(NOTE + message.name, message.rid)
                self.on_note(message)
            else:
                self.on_peer_message(message)
        return shared

    async def share(self, messages: list[Message]) -> list[Message]:
        """Requests go to the attention group, and control requests to the whole TP group."""
        attn_tp, tp = self.ports.attn_tp, self.ports.tp
        if self.place.layout.dp_size == 1:
            return await tp.broadcast("intake", messages)
        controls: list[Message] = [each for each in messages if isinstance(each, Control)]
        work: list[Message] = [each for each in messages if not isinstance(each, Control)]
        if attn_tp.size > 1:
            work = await attn_tp.broadcast("intake", work)
        return work + await tp.broadcast("control", controls)

    async def handle(self, message: Message) -> None:
        self.changed = True
        if isinstance(message, Generate):
            self.on_generate(message)
        elif isinstance(message, Abort):
            if message.rid in self.requests:
                self.emit(AbortSeen(message.rid))
                self.abort(self.requests[message.rid])
        elif isinstance(message, Inquire):
            if self.is_leader and message.rid not in self.requests:
                lost = LegEnded(message.rid, self.place.role, "failed", "the request never arrived")
                self.courier.post(self.ports.router, lost)
        elif isinstance(message, Control):
            await self.on_control(message)

    def on_generate(self, leg: Generate) -> None:
        req = self.make_req(leg)
        if reason := self.screen(req):
            self.answer(req, "rejected", reason)
        else:
            self.requests[req.rid] = req
            self.enqueue(req)

    def screen(self, req: R) -> str | None:
        """Why this request could never be served, if it could not."""
        total, context = req.input_tokens + req.max_new_tokens, self.deployment.model.context_length
        return f"{total} tokens exceed the context of {context}" if total > context else None

    def abort(self, req: R) -> None:
        if req.queue != self.__quarantine_name:
            self.fail(req, "aborted", "aborted")

    async def on_control(self, control: Control) -> None:
        flush = control.action == "flush_cache"
        votes = [int(not flush or self.can_flush())]
        if self.ports.tp.size > 1:
            votes = await self.ports.tp.all_reduce_min(control.action, votes, ())
        if flush and votes[0]:
            self.reach("cache_flushed")
            self.flush_cache()
        if self.place.rank == 0:
            self.courier.post(self.ports.router, ControlDone(control.id, bool(votes[0])))

    def can_flush(self) -> bool:
        return not self.requests

    def flush_cache(self) -> None:
        self.kv.flush()

    # Votes and queues

    async def vote(self, tag: str, reqs: list[R], poll: Callable[[R], int]) -> list[int]:
        """The lowest of each request's polls over the attention group."""
        votes = list(map(poll, reqs))
        if self.ports.attn_tp.size == 1:
            return votes
        return await self.ports.attn_tp.all_reduce_min(tag, votes, [req.rid for req in reqs])

    def add_queue(self, name: str, is_long: bool = False) -> dict[int, R]:
        # Finding the head of a plain dict slows down with every removal.
        return self.queues.setdefault(name, OrderedDict() if is_long else {})

    def move(self, req: R, queue: str) -> None:
        queues, rid = self.queues, req.rid
        if req.queue in queues:
            del queues[req.queue][rid]
        if queue in queues:
            queues[queue][rid] = req
        req.queue, req.refusal = queue, None
        self.changed = True
        self.emit(Moved(rid, queue))

    def answer(self, req: R, outcome: Outcome, reason: str = "") -> None:
        if self.is_leader:
            ended = LegEnded(req.rid, self.place.role, outcome, reason)
            self.courier.post(self.ports.router, ended)

    def fail(self, req: R, outcome: Outcome, reason: str) -> None:
        """Every rank of the group calls this together."""
        self.answer(req, outcome, reason)
        self.cancel_transfer(req)
        self.retire(req)

    def hold(self, req: R) -> None:
        """Keep its memory until nothing can touch it any more, on any rank."""
        self.move(req, self.__quarantine_name)

    async def poll_quarantine(self) -> None:
        reqs = list(self.quarantine.values())
        self.apply_quarantine(reqs, await self.vote("quarantine", reqs, self.poll_settled))

    def poll_settled(self, req: R) -> int:
        return KVPoll.SUCCESS if self.is_settled(req) else KVPoll.TRANSFERRING

    def apply_quarantine(self, reqs: list[R], polls: list[int]) -> None:
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.SUCCESS:
                self.release(req)

    def release(self, req: R) -> None:
        """Give back all that the request holds, and forget it."""
        self.release_pages(req)
        self.release_slot(req)
        self.forget(req)

    def forget(self, req: R) -> None:
        self.close_transfer(req)
        del self.requests[req.rid]
        self.move(req, self.__done_name)

    def release_slot(self, req: R) -> None:
        self.kv.release_slot(req)

    def on_memory_freed(self) -> None:
        """Other than by a request's end."""

    # Batches

    async def schedule(self) -> bool:
        """Launch the next batch, if there is one."""
        batch, reqs = await self.next_batch()
        if self.place.layout.dp_size > 1:
            batch = await self.dp_sync(batch)
        if batch is not None:
            self.launch(batch, reqs)
        return batch is not None

    async def dp_sync(self, batch: Batch | None) -> Batch | None:
        """The experts span all attention groups, so one without work runs an idle batch."""
        gathered = await self.ports.tp.all_gather("dp_sync", [self.token_count(batch)])
        dp_tokens = tuple(counts[0] for counts in gathered[:: self.ports.attn_tp.size])
        if not any(dp_tokens):
            return None
        return replace(batch or Batch("idle", []), dp_tokens=dp_tokens)

    def token_count(self, batch: Batch | None) -> int:
        if batch is None:
            return 0
        return sum([row.count for row in batch.rows])

    def launch(self, batch: Batch, reqs: list[R]) -> None:
        self.emit(Launched(batch.kind, [req.rid for req in reqs], self.token_count(batch)))
        self.in_flight.append(Flight(batch, reqs, self.ports.executor.launch(batch)))

    async def finish_oldest(self) -> None:
        output = await self.in_flight[0].forward
        flight = self.in_flight.popleft()
        if flight.reqs:
            self.finish(flight, output)

    def is_in_flight(self, req: R) -> bool:
        return any(req in flight.reqs for flight in self.in_flight)

    # Time

    def is_due(self, deadline_ns: int) -> bool:
        """Test a deadline. A parked rank is woken for those that were tested this way."""
        if self.now_ns >= deadline_ns:
            return True
        if self.deadline_ns is None or deadline_ns < self.deadline_ns:
            self.deadline_ns = deadline_ns
        return False

    def times_out(self, rid: int, timer: str, started_ns: int, limit_ns: int) -> bool:
        if not self.is_due(started_ns + limit_ns):
            return False
        self.changed = True
        self.emit(TimedOut(rid, timer, limit_ns, self.host.now_ns() - started_ns - limit_ns))
        return True

    def wake(self) -> None:
        """For other tasks, when they change something that the scheduler polls."""
        self.changed = True
        self.host.wake()

    async def rest(self, launched: bool) -> None:
        """End the iteration."""
        self.check_invariants()
        self.deadline_ns, self.changed = None, False
        await self.host.rest(False, None, None)

    # For patches and findings

    def reach(self, point: str, rid: int = -1) -> None:
        self.emit(Reached(point, rid))

    def fault_point(self, point: str, rid: int = -1) -> bool:
        """False, unless a `fire_point` fault names it. A search finds such points by itself."""
        self.reach(FAULT_POINT + point, rid)
        return self.ports.fault_point(point, rid)

    def on_note(self, note: Note) -> None:
        """A patch's own message has arrived."""

    def check_invariants(self) -> None:
        """A patch's own checks, at the end of every iteration. See `violate`."""

    def violate(self, verdict: Verdict, invariant: str, detail: str = "") -> None:
        self.emit(Violated(verdict, invariant, detail))

    def stuck(self) -> list[Stuck]:
        return [
            Stuck(req.rid, self.place.name, req.queue, self.holds(req), self.needs(req))
            for req in self.requests.values()
        ]

    def refuse(self, req: R, lacks: str, *numbers: int) -> None:
        """Every decision that leaves a request waiting says why, for a finding to quote."""
        req.refusal = self.now_ns, lacks, numbers

    def why_refused(self, req: R, decision: str) -> str:
        if req.refusal:
            at_ns, lacks, numbers = req.refusal
            return f"{lacks.format(*numbers)}, as of {at_ns / 1e6:.3f} ms"
        for other in self.queues[req.queue].values():
            if other.refusal:
                return f"its turn, after {rid_label(other.rid)}"
        return f"to be considered by `{decision}`, which has not refused it"

    def holds(self, req: R) -> str:
        return self.kv.holds(req)

    # What each side supplies

    def make_req(self, leg: Generate) -> R:
        raise NotImplementedError

    def enqueue(self, req: R) -> None:
        raise NotImplementedError

    def on_peer_message(self, message: Message) -> None:
        raise NotImplementedError

    async def poll_queues(self) -> None:
        raise NotImplementedError

    async def next_batch(self) -> tuple[Batch | None, list[R]]:
        raise NotImplementedError

    def finish(self, flight: Flight[R], output: Output) -> None:
        raise NotImplementedError

    def fail_transfer(self, req: R) -> None:
        raise NotImplementedError

    def cancel_transfer(self, req: R) -> None:
        raise NotImplementedError

    def retire(self, req: R) -> None:
        """The request has ended: release it now, or as soon as that is safe."""
        raise NotImplementedError

    def is_settled(self, req: R) -> bool:
        """Whether, on this rank, nothing can read or write its memory any more."""
        raise NotImplementedError

    def release_pages(self, req: R) -> None:
        raise NotImplementedError

    def close_transfer(self, req: R) -> None:
        raise NotImplementedError

    def needs(self, req: R) -> str:
        raise NotImplementedError
