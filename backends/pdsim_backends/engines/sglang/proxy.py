"""Stands for one rank of SGLang among the ports.

Each of its threads has a task here, which awaits the port for whatever the thread would block on
and then lets the thread go on. So the scenario's clock and faults decide what happens when.
"""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush

from msgspec.structs import replace

from pdsim.core import events, queues
from pdsim.core.batch import Batch, Output, Row
from pdsim.core.keys import ns_from_ms, ns_from_s
from pdsim.core.messages import (
    Abort,
    Address,
    Control,
    ControlDone,
    Generate,
    HeadSlice,
    Inquire,
    LegEnded,
    Note,
)
from pdsim.core.ports import KVWrite, RankPorts, Signal
from pdsim.core.request import Request
from pdsim.engine.courier import Courier
from pdsim.faults.schedule import is_about
from pdsim.faults.timing import FaultyHost
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.faults import TimeoutWrite
from pdsim.scenario.topology import Place
from pdsim_backends.engines.sglang import wire
from pdsim_backends.engines.sglang.life_cycle import timers_s
from pdsim_backends.engines.sglang.names import units_at
from pdsim_backends.engines.sglang.rendezvous import Rendezvous
from pdsim_backends.engines.sglang.wire import SCHEDULER_THREAD, Report, Resume

_TIMER_OF = {
    queues.PREFILL_BOOTSTRAP: "bootstrap",
    queues.DECODE_TRANSFER: "waiting",
    queues.DECODE_QUARANTINE: "deferred_release",
}


@dataclass
class Directory:
    """What the proxies of one run know of each other."""

    addresses: dict[str, Address] = field(default_factory=dict)  # by endpoint and by session
    buffers: dict[Address, wire.Ready] = field(default_factory=dict)
    dead: set[Address] = field(default_factory=set)
    requests: dict[int, Request] = field(default_factory=dict)
    messages: list[wire.Sent] = field(default_factory=list)


class RankProxy:
    def __init__(
        self,
        deployment: Deployment,
        place: Place,
        ports: RankPorts,
        directory: Directory,
        rendezvous: Rendezvous,
        step: Callable[[Resume], Report],
    ) -> None:
        self.address = ports.mailbox.address
        self.is_looking_up = False  # which SGLang does before a request enters any queue
        self._deployment, self._place, self._ports = deployment, place, ports
        self._host, self._directory, self._step = ports.host, directory, step
        self._rendezvous = rendezvous
        self._timers_ns = {
            k: ns_from_s(s) for k, s in timers_s(deployment.scenario.timeouts).items()
        }
        self._courier = Courier(ports)
        self._inputs: list[wire.Input] = []
        self._arrived: set[int] = set()
        self._inboxes: dict[str, deque[list[bytes]]] = defaultdict(deque)  # by endpoint
        self._readers: dict[str, Signal] = {}
        self._parked: dict[int, Signal] = {}  # by thread
        self._pollers: dict[int, Signal] = {}
        self._forwards: deque[tuple[list[int], Awaitable[Output]]] = deque()
        self._writes: dict[int, events.WriteEnded] = {}  # let through, and yet to be heard of
        self._deadlines_ns: list[int] = []
        self._silent_iterations = 0
        self._silent_iterations_to_park = _silent_iterations_to_park(deployment, place)
        self._last_deed_ns = 0

    def start(self) -> None:
        self._host.spawn("scheduler", self._run_scheduler())
        self._host.spawn("mail", self._sort_mail())

    async def _run_scheduler(self) -> None:
        if self._place.role == "prefill":
            await self._ports.routes.register()
        await self._follow(SCHEDULER_THREAD)

    async def _follow(self, thread: int) -> None:
        resume, is_news = self._resume(thread), False
        while True:
            report = self._step(resume)
            if report.deeds:
                self._record(thread, report.deeds)
            if thread != SCHEDULER_THREAD and (is_news or report.deeds):
                self._wake()
            wait = report.wait
            if isinstance(wait, wire.Exited):
                return
            resume = await self._await(thread, wait)
            # A sleep that ends, and a call that succeeds, are a heartbeat's daily round.
            is_news = resume.ok != isinstance(wait, wire.Http)

    async def _sort_mail(self) -> None:
        while True:
            await self._ports.mailbox.wait()
            for message in self._ports.mailbox.drain():
                if isinstance(message, Generate):
                    self._directory.requests[message.rid] = message.request
                    self._arrived.add(message.rid)
                if isinstance(message, Generate | Abort | Control):
                    self._inputs.append(message)
                    self._wake()
                elif isinstance(message, Inquire) and message.rid not in self._arrived:
                    # A real router's HTTP call would have failed.
                    lost = LegEnded(message.rid, self._place.role, "failed", "it never arrived")
                    self._courier.post(self._ports.router, lost)
                # Whether a killed process had flushed its socket is up to the kernel: say not.
                elif isinstance(message, Note) and message.sender not in self._directory.dead:
                    sent = self._directory.messages[message.values[0]]
                    self._inboxes[sent.endpoint].append(sent.frames)
                    if reader := self._readers.pop(sent.endpoint, None):
                        reader.set()

    # What a thread waits for

    async def _await(self, thread: int, wait: wire.Wait) -> Resume:
        ok, payloads = True, list[bytes]()
        match wait:
            case wire.Iterate():
                await self._rest(wait)
                inputs, self._inputs = tuple(self._inputs), []
                return Resume(thread, self._host.now_ns(), inputs=inputs)
            case wire.Collective():
                await self._sit_out_pause(thread)
                payloads = await self._rendezvous.join(self._place.rank, wait)
            case wire.Match():
                await self._sit_out_pause(thread)
                payloads = await self._rendezvous.match(wait)
            case wire.Park():
                ok = await self._park(thread, wait)
            case wire.AwaitForward():
                chunked, forward = self._forwards.popleft()
                await forward
                for rid in chunked:
                    self._ports.emit(events.Reached("prefill.chunk", rid))
            case wire.HostCopy():
                await self._ports.executor.offload((), wait.tokens)
            case wire.Http():
                ok = await self._call_bootstrap_server(wait)
            case wire.Receive():
                payloads = await self._receive(wait)
                ok = bool(payloads)
            case wire.Write():
                return await self._carry(thread, wait)
        return Resume(thread, self._host.now_ns(), ok, payloads=payloads)

    async def _rest(self, iteration: wire.Iterate) -> None:
        now_ns, deadlines_ns = self._host.now_ns(), self._deadlines_ns
        self._silent_iterations = 0 if iteration.busy else self._silent_iterations + 1
        if not (iteration.busy or iteration.has_requests):
            deadlines_ns.clear()
        while deadlines_ns and deadlines_ns[0] <= now_ns:
            heappop(deadlines_ns)
            self._silent_iterations = 0
        deadline_ns = None
        if iteration.has_requests:  # look now and then, for a timer of someone's own branch
            deadline_ns = now_ns + max(now_ns - self._last_deed_ns, ns_from_s(1)) // 2
            deadline_ns = min([deadline_ns, *deadlines_ns[:1]])
        is_quiet = self._silent_iterations >= self._silent_iterations_to_park
        await self._host.rest(is_quiet, deadline_ns, None)

    async def _sit_out_pause(self, thread: int) -> None:
        is_up = self.address in self._directory.buffers
        if isinstance(self._host, FaultyHost) and thread == SCHEDULER_THREAD and is_up:
            await self._host.sit_out_pause()

    async def _park(self, thread: int, park: wire.Park) -> bool:
        signal = self._parked[thread] = self._host.signal("another thread")
        if park.is_polling:
            self._pollers[thread] = signal
        was_woken = await signal.wait(park.timeout_ns)
        self._pollers.pop(thread, None)
        return was_woken and not park.is_polling  # or two pollers would wake each other for ever

    async def _receive(self, call: wire.Receive) -> list[bytes]:
        inbox = self._inboxes[call.endpoint]
        if not inbox and call.timeout_ns != 0:
            reader = self._readers[call.endpoint] = self._host.signal("a message")
            await reader.wait(call.timeout_ns)
        return inbox.popleft() if inbox else []

    async def _call_bootstrap_server(self, call: wire.Http) -> bool:
        routes, timeouts = self._ports.routes, self._deployment.scenario.timeouts
        if call.probe:
            return await routes.probe(call.replica, ns_from_s(timeouts.http_s)) >= 0
        self._wake_after("lookup_retry")
        self.is_looking_up = True
        try:
            return await routes.lookup(call.replica, call.timeout_ns) is not None
        finally:
            self.is_looking_up = False

    async def _carry(self, thread: int, write: wire.Write) -> Resume:
        """Waits until the write would land. The transfer engine then does it."""
        to, transport = self._directory.addresses[write.session], self._ports.transport
        if write.part == "probe":
            return Resume(thread, self._host.now_ns(), to not in self._directory.dead)
        theirs = self._directory.buffers[to]
        target = units_at(theirs.pages if write.part == "kv" else theirs.slots, write.target)
        self._ports.emit(events.WriteStarted(write.rid, to.node, write.part, target))
        if write.part == "kv":
            their_heads = self._deployment.place(to.node).shard.kv_heads
            heads = HeadSlice(0, 0, min(len(their_heads), len(self._place.shard.kv_heads)))
            ok = await transport.write_kv(to, KVWrite(write.rid, write.source, target, heads))
        else:
            ok = await transport.write_metadata(to, write.rid, 0, 0)
        self._writes[thread] = events.WriteEnded(write.rid, to.node, write.part, bool(ok))
        lands_in_ns = self._late_landing_ns(write) if ok is None else None
        return Resume(thread, self._host.now_ns(), bool(ok), lands_in_ns=lands_in_ns)

    def _late_landing_ns(self, write: wire.Write) -> int:
        return max(
            ns_from_ms(fault.by_ms)
            for fault in self._deployment.scenario.faults
            if isinstance(fault, TimeoutWrite)
            and fault.part == write.part
            and is_about(fault.request, write.rid)
        )

    # What a thread has done

    def _record(self, thread: int, deeds: list[wire.Deed]) -> None:
        for deed in deeds:
            match deed:
                case wire.Posted():  # pipeline stages talk even when they are idle
                    self._rendezvous.post(deed)
                    continue
                case events.BaseEvent():
                    self._ports.emit(deed)
                    if isinstance(deed, events.Moved) and deed.queue in _TIMER_OF:
                        self._wake_after(_TIMER_OF[deed.queue])
                case wire.Woken():
                    self._parked[deed.thread].set()
                case wire.Sent():
                    self._send(deed)
                case wire.Forward():
                    self._launch(deed)
                case wire.Wrote():
                    self._ports.emit(replace(self._writes.pop(thread), ok=deed.ok))
                case LegEnded() | ControlDone():
                    self._courier.post(self._ports.router, deed)
                case wire.ThreadStarted():
                    self._host.spawn(deed.name, self._follow(deed.thread))
                case wire.Bound():
                    self._directory.addresses[deed.name] = self.address
                case wire.Ready():
                    self._directory.buffers[self.address] = deed
            self._silent_iterations, self._last_deed_ns = -1, self._host.now_ns()

    def _send(self, sent: wire.Sent) -> None:
        messages = self._directory.messages
        note = Note(sent.kind, sent.rid, self.address, (len(messages),))
        messages.append(sent)
        self._courier.post(self._directory.addresses[sent.endpoint], note)

    def _launch(self, forward: wire.Forward) -> None:
        rows = [
            Row(rid, self._directory.requests[rid], (), start, count)
            for rid, start, count in zip(forward.rids, forward.starts, forward.counts, strict=True)
        ]
        if rows:
            self._ports.emit(events.Launched(forward.kind, forward.rids, sum(forward.counts)))
        batch = Batch(forward.kind, rows)
        self._forwards.append((forward.chunked, self._ports.executor.launch(batch)))

    def _wake_after(self, timer: str) -> None:
        heappush(self._deadlines_ns, self._host.now_ns() + self._timers_ns[timer])

    def _wake(self) -> None:
        self._silent_iterations = 0
        self._host.wake()
        while self._pollers:
            self._pollers.popitem()[1].set()

    def _resume(self, thread: int) -> Resume:
        return Resume(thread, self._host.now_ns())


def _silent_iterations_to_park(deployment: Deployment, place: Place) -> int:
    """An iteration can change what no event shows, such as which batch was the last."""
    arguments = deployment.scenario.side(place.role).engine_args or {}
    polls_every: int = arguments.get("disaggregation_decode_polling_interval", 1)
    stages = place.layout.pp_size
    return 2 * polls_every * (1 if stages == 1 else 2 * stages)
