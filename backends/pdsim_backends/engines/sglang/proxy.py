"""Stands for one SGLang process among the ports.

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
from pdsim.core.findings import Stuck
from pdsim.core.keys import ns_from_s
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
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.sglang import deferred_release_s, lookup_retry_s
from pdsim.scenario.topology import Place
from pdsim_backends.engines.sglang import wire
from pdsim_backends.engines.sglang.wire import SCHEDULER_THREAD, Report, Resume

# An iteration can change what no event shows, such as which batch was the last.
_SILENT_ITERATIONS_TO_PARK = 2


@dataclass
class Directory:
    """What the proxies of one run know of each other."""

    addresses: dict[str, Address] = field(default_factory=dict)  # by endpoint and by session
    alive: set[Address] = field(default_factory=set)
    requests: dict[int, Request] = field(default_factory=dict)


class _Queue:
    """For one reader."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._items: deque[int] = deque()

    def put(self, item: int) -> None:
        self._items.append(item)
        self._signal.set()

    async def get(self) -> int:
        while not self._items:
            await self._signal.wait()
        return self._items.popleft()


class RankProxy:
    def __init__(
        self,
        deployment: Deployment,
        place: Place,
        ports: RankPorts,
        directory: Directory,
        step: Callable[[Resume], Report],
    ) -> None:
        self.stack: tuple[str, ...] = ()  # of the scheduler's thread
        self.is_looking_up = False  # which SGLang does before a request enters any queue
        self._deployment, self._place, self._ports = deployment, place, ports
        self._host, self._directory, self._step = ports.host, directory, step
        self._courier = Courier(ports)
        self._inputs: list[wire.Input] = []
        self._arrived: set[int] = set()
        self._peer_messages = _Queue(self._host.signal("a message"))
        self._chunks: dict[int, _Queue] = defaultdict(lambda: _Queue(self._host.signal("a chunk")))
        self._forwards: deque[tuple[list[int], Awaitable[Output]]] = deque()
        self._passes_over = 0
        self._stream_waiters: list[Signal] = []
        self._writes: list[events.WriteEnded] = []  # let through, and yet to be heard of
        self._deadlines_ns: list[int] = []
        self._silent_iterations = 0
        self._last_deed_ns = 0
        self._stuck: list[Stuck] = []

    def start(self, first: Report) -> None:
        self._record(first)
        self._host.spawn("scheduler", self._run_scheduler())
        self._host.spawn("mail", self._sort_mail())

    def stuck(self) -> list[Stuck]:
        return [replace(each, rank=self._place.name) for each in self._stuck]

    async def _run_scheduler(self) -> None:
        if self._place.role == "prefill":
            await self._ports.routes.register()
        await self._follow(self._resume(SCHEDULER_THREAD, inputs=self._take_inputs()))

    async def _follow(self, resume: Resume) -> None:
        thread, is_news = resume.thread, True
        while True:
            report = self._step(resume)
            self._record(report)
            if thread == SCHEDULER_THREAD:
                self.stack = report.stack
            elif is_news:
                self._wake()
            if isinstance(report.wait, wire.Exited):
                return
            resume = await self._await(thread, report.wait)
            is_news = not (resume.ok and isinstance(report.wait, wire.Sleep | wire.Http))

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
                elif isinstance(message, Note) and message.sender in self._directory.alive:
                    self._peer_messages.put(message.values[0])

    # What a thread waits for

    async def _await(self, thread: int, wait: wire.Wait) -> Resume:
        match wait:
            case wire.Iterate():
                await self._rest(wait)
                return self._resume(thread, inputs=self._take_inputs())
            case wire.AwaitForward():
                await self._finish_oldest()
            case wire.AwaitStream():
                while self._passes_over < wait.passes:
                    self._stream_waiters.append(self._host.signal("the stream"))
                    await self._stream_waiters[-1].wait()
            case wire.HostCopy():
                await self._ports.executor.offload((), wait.tokens)
            case wire.Collective():
                await self._ports.tp.all_gather(wait.call, [])
            case wire.Sleep():
                await self._host.sleep(wait.duration_ns)
            case wire.Http():
                return self._resume(thread, ok=await self._call_bootstrap_server(wait))
            case wire.Receive():
                return self._resume(thread, digest=await self._peer_messages.get())
            case wire.Dequeue():
                await self._chunks[wait.queue].get()
            case wire.Write():
                return self._resume(thread, ok=await self._carry(wait))
        return self._resume(thread)

    async def _rest(self, iteration: wire.Iterate) -> None:
        now_ns, deadlines_ns = self._host.now_ns(), self._deadlines_ns
        self._silent_iterations = 0 if iteration.busy else self._silent_iterations + 1
        if not iteration.busy:
            self._stuck = iteration.stuck
        while deadlines_ns and (deadlines_ns[0] <= now_ns or not (iteration.busy or self._stuck)):
            heappop(deadlines_ns)
            self._silent_iterations = 0
        deadline_ns = None
        if self._stuck:  # look now and then, for a timer of someone's own branch
            deadline_ns = now_ns + max(now_ns - self._last_deed_ns, ns_from_s(1)) // 2
            deadline_ns = min([deadline_ns, *deadlines_ns[:1]])
        is_quiet = self._silent_iterations >= _SILENT_ITERATIONS_TO_PARK
        await self._host.rest(is_quiet, deadline_ns, None)

    async def _finish_oldest(self) -> None:
        chunked, forward = self._forwards.popleft()
        await forward
        self._passes_over += 1
        while self._stream_waiters:
            self._stream_waiters.pop().set()
        for rid in chunked:
            self._ports.emit(events.Reached("prefill.chunk", rid))

    async def _call_bootstrap_server(self, call: wire.Http) -> bool:
        routes, timeouts = self._ports.routes, self._deployment.scenario.timeouts
        if call.probe:
            return await routes.probe(call.replica, ns_from_s(timeouts.http_s)) >= 0
        self._wake_after(ns_from_s(lookup_retry_s(timeouts)))
        self.is_looking_up = True
        try:
            return await routes.lookup(call.replica, call.timeout_ns) is not None
        finally:
            self.is_looking_up = False

    async def _carry(self, write: wire.Write) -> bool:
        """Waits until the write would land. Mooncake then does it."""
        to, transport = self._directory.addresses[write.session], self._ports.transport
        self._ports.emit(events.WriteStarted(write.rid, to.node, write.part, write.target))
        if write.part == "kv":
            theirs = self._deployment.place(to.node).shard.kv_heads
            heads = HeadSlice(0, 0, min(len(theirs), len(self._place.shard.kv_heads)))
            ok = await transport.write_kv(to, KVWrite(write.rid, write.source, write.target, heads))
        else:
            ok = await transport.write_metadata(to, write.rid, 0, 0)
        self._writes.append(events.WriteEnded(write.rid, to.node, write.part, ok))
        return ok

    # What a thread has done

    def _record(self, report: Report) -> None:
        for deed in report.deeds:
            self._silent_iterations, self._last_deed_ns = -1, self._host.now_ns()
            match deed:
                case wire.Ready():
                    address = self._ports.mailbox.address
                    self._directory.addresses |= {deed.endpoint: address, deed.session: address}
                    self._directory.alive.add(address)
                case wire.ThreadStarted():
                    self._host.spawn(deed.name, self._start_thread(deed.thread))
                case wire.Enqueued():
                    self._chunks[deed.queue].put(0)
                case wire.Sent():
                    self._send(deed)
                case wire.Forward():
                    self._launch(deed)
                case wire.Wrote():
                    self._ports.emit(replace(self._writes.pop(), ok=deed.ok))
                case LegEnded() | ControlDone():
                    self._courier.post(self._ports.router, deed)
                case events.BaseEvent():
                    self._ports.emit(deed)
                    self._note_timer(deed)

    async def _start_thread(self, thread: int) -> None:
        await self._follow(self._resume(thread))

    def _send(self, sent: wire.Sent) -> None:
        note = Note(sent.kind, sent.rid, self._ports.mailbox.address, (sent.digest,))
        self._courier.post(self._directory.addresses[sent.endpoint], note)

    def _launch(self, forward: wire.Forward) -> None:
        rows = [
            Row(rid, self._directory.requests[rid], (), start, count)
            for rid, start, count in zip(forward.rids, forward.starts, forward.counts, strict=True)
        ]
        self._ports.emit(events.Launched(forward.kind, forward.rids, sum(forward.counts)))
        batch = Batch(forward.kind, rows)
        self._forwards.append((forward.chunked, self._ports.executor.launch(batch)))

    def _note_timer(self, event: events.Event) -> None:
        timeouts = self._deployment.scenario.timeouts
        match event:
            case events.Moved(queue=queues.PREFILL_BOOTSTRAP):
                self._wake_after(ns_from_s(timeouts.bootstrap_s))
            case events.Moved(queue=queues.DECODE_TRANSFER):
                self._wake_after(ns_from_s(timeouts.waiting_s))
            case events.Moved(queue=queues.DECODE_QUARANTINE):
                self._wake_after(ns_from_s(deferred_release_s(timeouts)))

    def _wake_after(self, delay_ns: int) -> None:
        heappush(self._deadlines_ns, self._host.now_ns() + delay_ns)

    def _wake(self) -> None:
        self._silent_iterations = 0
        self._host.wake()

    def _take_inputs(self) -> tuple[wire.Input, ...]:
        inputs, self._inputs = tuple(self._inputs), []
        return inputs

    def _resume(
        self, thread: int, ok: bool = True, inputs: tuple[wire.Input, ...] = (), digest: int = 0
    ) -> Resume:
        return Resume(thread, self._host.now_ns(), ok, inputs, digest)
