"""A trace for ui.perfetto.dev, in Chrome's JSON format. It is written as the run goes.

Each rank is a process. Its threads are the scheduler, the stream and each outgoing link, and
every queue is a track with a slice for each request in it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec

from pdsim.core import events
from pdsim.core.batch import Batch
from pdsim.core.events import Event
from pdsim.core.files import atomic_writer
from pdsim.core.pages import describe, page_count
from pdsim.core.request import rid_label, sample_rid
from pdsim.core.result import RunOptions
from pdsim.report.text import printable
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import ROUTER

_RIDS_LISTED = 32


class Spot(NamedTuple):
    """A moment inside a slice, where a flow can start or end."""

    node: int
    track: str
    at_ns: int


class Write(NamedTuple):
    track: str
    start_ns: int
    event: events.WriteStarted


@contextmanager
def tracing(
    path: Path, deployment: Deployment, options: RunOptions, has_passes: bool
) -> Iterator[RunOptions]:
    """Gives the options for a run that writes the trace."""
    with atomic_writer(path) as file:
        trace = Trace(file, deployment, has_passes)
        yield replace(options, observers=(*options.observers, trace), on_forward=trace.on_forward)
        trace.close()


class Trace:
    """An observer. Without `has_passes`, nobody calls `on_forward`, and launches stand in."""

    def __init__(self, file: TextIO, deployment: Deployment, has_passes: bool) -> None:
        self._file = file
        self._deployment = deployment
        self._has_passes = has_passes
        self._now_ns = 0
        self._ids = count(1)
        self._threads: dict[tuple[int, str], int] = {}
        self._busy_links: set[tuple[int, str]] = set()
        self._pages: Counter[int] = Counter()
        # By node and rid, for as long as the node knows the request.
        self._spans: dict[tuple[int, int], tuple[str, int]] = {}  # the queue, and the slice's id
        self._origins: defaultdict[tuple[int, int], list[Spot]] = defaultdict(list)
        self._writes: defaultdict[tuple[int, int, int], list[Write]] = defaultdict(list)
        self._separator = '{"displayTimeUnit":"ms","traceEvents":[\n'
        for node in range(len(deployment.places) + 1):
            self._put("M", node, 0, 0, "process_name", args={"name": deployment.name(node)})
            self._put("M", node, 0, 0, "process_sort_index", args={"sort_index": node})

    def __call__(self, at_ns: int, node: int, event: Event) -> None:
        self._now_ns = max(self._now_ns, at_ns)
        match event:
            case events.Submitted(request):
                for sample in range(request.samples):
                    self._enter(node, sample_rid(request.id, sample), "awaiting a token", at_ns)
            case events.FirstToken(rid) if (ROUTER, rid) in self._spans:
                self._enter(ROUTER, rid, "streaming", at_ns)
            case events.Resolved(rid, outcome, reason):
                self._leave(node, rid, at_ns)
                if outcome != "completed":
                    self._mark(node, at_ns, outcome, rid=rid, reason=printable(reason))
            case events.Moved(rid, queue):
                self._on_moved(at_ns, node, rid, queue)
            case events.Launched(kind, rids, tokens) if not self._has_passes:
                self._on_pass(node, at_ns, at_ns, f"launch {kind}", rids, tokens)
            case events.WriteStarted(rid, to, "kv"):
                self._writes[node, to, rid].append(Write(self._take_link(node, to), at_ns, event))
            case events.WriteEnded(rid, to, "kv", ok) if (node, to, rid) in self._writes:
                self._end_write(node, to, rid, at_ns, "landed" if ok else "failed")
            case events.Acquired("pages", _, runs):
                self._count_pages(node, at_ns, page_count(runs))
            case events.Released("pages", _, runs):
                self._count_pages(node, at_ns, -page_count(runs))
            case events.PoolReset("pages"):
                self._count_pages(node, at_ns, -self._pages[node])
            case events.ReplicaKilled(role, replica):
                self._cut_off({each.node for each in self._deployment.replica(role, replica)})
            case events.FaultStarted(index):
                tag = self._deployment.scenario.faults[index].__struct_config__.tag
                self._mark(node, at_ns, f"fault {index}: {tag}")
            case events.AbortSeen(rid):
                self._mark(node, at_ns, "abort seen", rid=rid)
            case events.TimedOut(rid, timer):
                self._mark(node, at_ns, f"{timer} timeout", rid=rid)
            case events.Reached(point, rid):
                self._mark(node, at_ns, point, rid=rid)
            case events.Crashed(error):
                self._mark(node, at_ns, "crash", error=printable(error))

    def on_forward(self, node: int, start_ns: int, end_ns: int, batch: Batch) -> None:
        rids, tokens = [row.rid for row in batch.rows], sum([row.count for row in batch.rows])
        self._now_ns = max(self._now_ns, end_ns)
        self._on_pass(node, start_ns, end_ns, batch.kind, rids, tokens)

    def close(self) -> None:
        self._cut_off(set(range(len(self._deployment.places) + 1)))
        self._file.write("\n]}\n")

    def _on_pass(
        self, node: int, start_ns: int, end_ns: int, name: str, rids: list[int], tokens: int
    ) -> None:
        facts = {"requests": len(rids), "tokens": tokens, "rids": str(rids[:_RIDS_LISTED])}
        spot = self._slice(node, "stream", start_ns, end_ns, name, facts)
        for rid in rids:
            if self._deployment.place(node).role == "decode":
                self._flow(self._origins.pop((node, rid), []), spot, rid)
            elif (node, rid) in self._spans:
                self._origins[node, rid] = [spot]

    def _on_moved(self, at_ns: int, node: int, rid: int, queue: str) -> None:
        life_cycle = self._deployment.life_cycle
        if queue in life_cycle.final_queues:
            self._leave(node, rid, at_ns)
            self._origins.pop((node, rid), None)
            return
        self._enter(node, rid, queue, at_ns)
        if (node, rid) in self._origins and any(
            stage.name == life_cycle.collected and stage.ends_in == queue
            for stage in life_cycle.stages
        ):
            spot = self._mark(node, at_ns, "KV received", rid=rid)
            self._flow(self._origins[node, rid], spot, rid)
            self._origins[node, rid] = [spot]

    def _take_link(self, node: int, to: int) -> str:
        """Slices of one thread may not overlap, so writes that share a link each get a row."""
        way = "from" if self._deployment.place(node).role == "decode" else "to"
        link = f"link {way} {self._deployment.name(to)}"
        tracks = (f"{link} #{row}" if row > 1 else link for row in count(1))
        track = next(each for each in tracks if (node, each) not in self._busy_links)
        self._busy_links.add((node, track))
        return track

    def _end_write(self, node: int, to: int, rid: int, at_ns: int, outcome: str) -> None:
        track, start_ns, started = self._writes[node, to, rid].pop(0)
        if not self._writes[node, to, rid]:
            del self._writes[node, to, rid]
        self._busy_links.remove((node, track))
        facts = {"rid": rid, "pages": describe(started.runs), "outcome": outcome}
        spot = self._slice(node, track, start_ns, at_ns, f"KV of {rid_label(rid)}", facts)
        if isinstance(started, events.ReadStarted):
            node, to = to, node
        passes = [each for each in self._origins.get((node, rid), ()) if each.at_ns <= start_ns]
        self._flow(passes, spot, rid)
        if outcome == "landed" and (to, rid) in self._spans:
            self._origins[to, rid].append(spot)

    def _cut_off(self, nodes: set[int]) -> None:
        for key in [key for key in self._writes if key[0] in nodes]:
            while key in self._writes:
                self._end_write(*key, self._now_ns, "unfinished")
        for node, rid in [key for key in self._spans if key[0] in nodes]:
            self._leave(node, rid, self._now_ns)
            self._origins.pop((node, rid), None)
        for node in nodes & set(self._pages):
            self._count_pages(node, self._now_ns, -self._pages[node])

    def _enter(self, node: int, rid: int, queue: str, at_ns: int) -> None:
        self._leave(node, rid, at_ns)
        _, number = self._spans[node, rid] = printable(queue), next(self._ids)
        self._put("b", node, 0, at_ns, printable(queue), id2={"local": number}, args={"rid": rid})

    def _leave(self, node: int, rid: int, at_ns: int) -> None:
        if span := self._spans.pop((node, rid), None):
            self._put("e", node, 0, at_ns, span[0], id2={"local": span[1]})

    def _count_pages(self, node: int, at_ns: int, change: int) -> None:
        self._pages[node] += change
        # Pages taken ahead of need may overdraw the pool.
        size = self._deployment.capacities[self._deployment.place(node).role].pages
        self._put("C", node, 0, at_ns, "KV", args={"pages": min(size, self._pages[node])})

    def _mark(self, node: int, at_ns: int, name: str, **facts: object) -> Spot:
        return self._slice(node, "scheduler", at_ns, at_ns, printable(name), facts)

    def _slice(
        self, node: int, track: str, start_ns: int, end_ns: int, name: str, facts: object
    ) -> Spot:
        thread = self._thread(node, track)
        self._put("X", node, thread, start_ns, name, dur=(end_ns - start_ns) / 1000, args=facts)
        return Spot(node, track, (start_ns + end_ns) // 2)

    def _flow(self, origins: list[Spot], target: Spot, rid: int) -> None:
        for origin in origins:
            number = next(self._ids)
            for phase, (node, track, at_ns) in (("s", origin), ("f", target)):
                thread = self._thread(node, track)
                self._put(phase, node, thread, at_ns, rid_label(rid), id=number, bp="e")

    def _thread(self, node: int, track: str) -> int:
        if (node, track) not in self._threads:
            # Above every process's number: a thread with its process's would be the main one.
            thread = len(self._deployment.places) + 2 + len(self._threads)
            self._threads[node, track] = thread
            self._put("M", node, thread, 0, "thread_name", args={"name": track})
        return self._threads[node, track]

    def _put(
        self, phase: str, node: int, thread: int, at_ns: int, name: str, **more: object
    ) -> None:
        process = node + 1  # 0 is the idle process
        entry = {"ph": phase, "cat": "pdsim", "pid": process, "tid": thread or process}
        entry |= {"ts": at_ns / 1000, "name": name, **more}
        self._file.write(self._separator + msgspec.json.encode(entry).decode())
        self._separator = ",\n"
