"""The simulated deployment as HTTP handlers see it: they submit and abort, and it streams."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from pdsim.core import events
from pdsim.core.events import Event, Observer
from pdsim.core.findings import Finding
from pdsim.core.keys import ROLES
from pdsim.core.result import Run, RunOptions
from pdsim.engine.parts import Parts
from pdsim.judge.judge import Judge
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import ROUTER
from pdsim.serve.outside import OutsideParts, OutsideRouter, Rooms
from pdsim.serve.pacer import Pacer
from pdsim.serve.prompts import Requests
from pdsim.serve.tickets import Ask, Streams, Ticket, Worker
from pdsim.sim.kernel import LAST
from pdsim.sim.run import Driver
from pdsim.sim.world import World, simulated

Action = Literal["flush_cache", "health_check"]

_LAG_WORTH_A_NOTE_NS = 100_000_000


class Cluster:
    """With `as_workers`, routing is left to an outside router. Needs a running event loop."""

    def __init__(
        self,
        deployment: Deployment,
        parts: Parts,
        as_workers: bool,
        observers: Sequence[Observer] = (),
        on_finding: Callable[[Finding], None] = lambda finding: None,
    ) -> None:
        self.deployment = deployment
        self.tickets: dict[Ticket, None] = {}  # those whose handler is still running
        self.is_closed = False
        self.broken: asyncio.Future[Exception] = asyncio.Future()  # by a bug in pdsim itself
        self._streams = Streams(deployment.model.vocab_size)
        self._requests = Requests(deployment)
        self._on_finding: Callable[[Finding], None] | None = on_finding
        self._unsent_controls: deque[asyncio.Future[bool]] = deque()
        self._controls: dict[int, asyncio.Future[bool]] = {}
        watching = (self._streams.observe, self._observe, *observers)
        judged = load_parts(deployment.scenario).declared_in(deployment)
        self.judge = Judge(judged, simulated(deployment.model.is_toy), watching)
        self.world = World(deployment, self.judge, multi_steps=False)
        self.pacer = Pacer(self.world.kernel, self.broken.set_result)
        self._router = self.world.start(OutsideParts(parts) if as_workers else parts, None)
        self.rooms: Rooms | None = None
        if isinstance(self._router, OutsideRouter):
            self.rooms = Rooms(self._router, self.judge, self._requests, self._streams)
        self._driver = Driver(self.world, None, RunOptions())
        self._driver.watch()
        while self.world.kernel.env.peek() == 0:
            self.world.kernel.env.step()

    def workers_behind(self, endpoint: Worker | None) -> list[Worker]:
        layouts = self.deployment.layouts
        everyone = [Worker(role, each) for role in ROLES for each in range(layouts[role].replicas)]
        return [endpoint] if endpoint else everyone

    def is_up(self, endpoint: Worker | None) -> bool:
        """A worker is, or else at least one replica of each side."""
        up = self._router.ranks
        return not self.is_closed and (
            endpoint.replica in up[endpoint.role] if endpoint else all(up.values())
        )

    def submit(self, ticket: Ticket, ago_ns: int) -> None:
        """Parsing and tokenising are not part of the model, so it counts from when it came."""
        self.tickets[ticket] = None
        self.pacer.act(partial(self.rooms.submit if self.rooms else self._submit, ticket), ago_ns)

    def refuse(self, worker: Worker | None, ask: Ask) -> None:
        """It came to an endpoint that is down."""
        if self.rooms and worker and worker.role == "prefill":
            self.pacer.act(partial(self.rooms.on_prefill_refused, ask.room))

    def abort(self, ticket: Ticket) -> None:
        if ticket.is_open:
            self.pacer.act(partial(self._abort, ticket))

    def release(self, ticket: Ticket) -> None:
        """Its handler has ended, whether or not the client is still there."""
        del self.tickets[ticket]
        self.abort(ticket)

    async def control(self, action: Action, worker: Worker) -> bool:
        """Goes through the schedulers, so a hung one never answers."""
        if not self.pacer.has_started:
            return True
        answer: asyncio.Future[bool] = asyncio.Future()

        def send() -> None:
            if worker.replica in self._router.ranks[worker.role]:
                self._unsent_controls.append(answer)
                self._router.control(action, worker.role, worker.replica)
            elif not answer.done():
                answer.set_result(False)

        self.pacer.act(send)
        return await answer

    def announce_finding(self) -> None:
        if self.judge.finding and self._on_finding:
            self._on_finding(self.judge.finding)
            self._on_finding = None

    def conclude(self) -> Run:
        """Simulates what is still open at full speed, so that a hang need not be waited for."""
        self.is_closed, self._on_finding = True, None
        self.pacer.stop()
        self.pacer.act(self._end_workload)
        try:
            self._driver.run()
            self.judge.close()
        finally:
            self.world.close()
            for ticket in self.tickets:
                ticket.end("failed", "the server has shut down")
        costs = self.world.costs.values()
        self.judge.notes += dict.fromkeys(note for cost in costs for note in cost.notes())
        if self.pacer.worst_lag_ns > _LAG_WORTH_A_NOTE_NS:
            self.judge.notes.append(
                f"the simulation fell up to {self.pacer.worst_lag_ns / 1e6:,.0f} ms behind the "
                "wall clock, so clients saw longer latencies than these"
            )
        return self.judge.conclude()

    def _submit(self, ticket: Ticket) -> None:
        request = self._requests.make(ticket.ask)
        self._streams.bind(ticket, request)
        self._router.submit(request)

    def _abort(self, ticket: Ticket) -> None:
        if ticket.request and ticket.is_open:
            self.judge.excused.add(ticket.request.id)
        if self.rooms:
            self.rooms.abort(ticket)
        elif ticket.request:
            self._router.abort(ticket.request.id)

    def _end_workload(self) -> None:
        router = self._router

        def end_if_empty(_: int) -> None:
            if not router.samples:
                router.ports.emit(events.WorkloadEnded())

        if self.rooms:
            self.rooms.close()
        router.on_request_end = end_if_empty
        end_if_empty(-1)

    def _observe(self, at_ns: int, node: int, event: Event) -> None:
        if isinstance(event, events.Resolved) and not self.rooms:
            self._streams.end(event.rid, "decode", event.outcome, event.reason)
        elif isinstance(event, events.ControlSent) and self._unsent_controls:
            self._controls[event.id] = self._unsent_controls.popleft()
        elif isinstance(event, events.ControlAnswered):
            answer = self._controls.pop(event.id, None)
            if answer and not answer.done():
                answer.set_result(event.ok)
        elif isinstance(event, events.Crashed) and node != ROUTER:
            place = self.deployment.place(node)
            self.world.kernel.call(0, LAST, self._take_down, Worker(place.role, place.replica))
        self.announce_finding()

    def _take_down(self, worker: Worker) -> None:
        if worker in self.world.paces:
            self.world.kill(*worker)
