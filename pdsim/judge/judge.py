"""The judge: it sees events and the world's record of memory, and keeps the first finding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from pdsim.core import events
from pdsim.core.events import Event, Observer
from pdsim.core.findings import Finding, Stuck, Verdict, Wait
from pdsim.core.result import Result, Run
from pdsim.judge import hangs
from pdsim.judge.blindness import Blindness
from pdsim.judge.controls import Controls
from pdsim.judge.excuses import Excuses
from pdsim.judge.history import PAGE_EVENTS, History, Stamped
from pdsim.judge.ledger import Ledger
from pdsim.judge.moves import Moves
from pdsim.judge.ownership import Ownership
from pdsim.judge.pipeline import PipelineStages
from pdsim.judge.progress import Progress
from pdsim.judge.stalls import Look, Stalls, fits_easily
from pdsim.judge.summary import summarise
from pdsim.judge.tokens import Misread, Tokens
from pdsim.judge.view import WorldView
from pdsim.judge.waste import Lingering, Thrashing
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment

CUT_OFF = "a budget ran out"
# The judge acts on these, and must find the world as they left it.
URGENT = frozenset(
    (events.WorkloadEnded, events.TimedOut, events.ReplicaKilled, events.ReplicaRestarted)
)


class Judge:
    """Each node's events must come in its own order; across nodes, roughly in order of time."""

    def __init__(
        self,
        deployment: Deployment,
        view: WorldView,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.deployment = deployment
        self.finding: Finding | None = None
        self.resolved = 0
        self.pieces_run: set[str] = set()
        self.notes = list(deployment.notes)  # and then the world's own, for the result
        self.clock: Callable[[], int] = lambda: 0  # the simulator's, for what is not an event
        self.look: Look = lambda since_ns: ([], [])
        self.on_workload_end: Callable[[], None] = lambda: None
        # Batches are judged faster, so a simulator may append events here in place of `observe`.
        # It must `catch_up` straight after any of the URGENT kinds.
        self.backlog: list[Stamped] = []
        self.history = History(deployment)
        self.ledger = Ledger(deployment.life_cycle)
        self._view = view
        scenario = deployment.scenario
        self._is_patched = bool(scenario.patches) or scenario.scheduler != "reference"
        self._life_cycle = deployment.life_cycle
        self._legal_moves, self._final_queues = (
            self._life_cycle.moves,
            self._life_cycle.final_queues,
        )
        self._moves = Moves(deployment, self.report)
        self._observers = tuple(observers)
        self._ownership = Ownership(
            deployment, self.report, self._on_first_held, self._on_all_freed
        )
        self._progress = progress = Progress(deployment)
        self._excuses = excuses = Excuses(deployment, self.ledger, progress.latency_ns)
        self._stalls = Stalls(
            deployment,
            self.ledger,
            progress,
            excuses,
            self.history,
            self.report,
            lambda ns: self.look(ns),
        )
        self._lingering = Lingering(deployment, self.ledger, progress, excuses, self.suspect)
        self._thrashing = Thrashing(deployment, self.suspect)
        self._controls = Controls(deployment, progress, self.suspect)
        self._blindness = Blindness(self.suspect)
        self._lesser_finding: Finding | None = None
        self._has_completed = self._has_killed = False
        self._tokens = Tokens(deployment, view.has_tokens, self.history, self.report)
        self.excused = excuses.excused
        self._leaders = {place.node: place for place in deployment.places if place.is_leader}
        self._silenced: set[int] = set()  # the dead, and after `close` all
        self._unjudged: Iterator[Stamped] = iter(())
        self._has_workload_ended = self._is_closed = False
        self._handlers: dict[type, Callable[[int, int, Any], None]] = {
            events.Submitted: self._on_submitted,
            events.Resolved: self._on_resolved,
            events.WorkloadEnded: self._on_workload_ended,
            events.Moved: self._on_moved,
            events.FirstToken: self._on_first_token,
            events.Streamed: self._on_streamed,
            events.Launched: self._on_launched,
            events.Acquired: self._ownership.on_acquired,
            events.Released: self._ownership.on_released,
            events.Cached: self._ownership.on_cached,
            events.PoolReset: self._on_pool_reset,
            events.WriteStarted: self._on_write_started,
            events.WriteEnded: self._on_write_ended,
            events.AbortSeen: self._on_abort_seen,
            events.TimedOut: self._on_timed_out,
            events.Reached: self._on_reached,
            events.ControlSent: self._on_control_sent,
            events.ControlAnswered: self._controls.on_answered,
            events.FaultStarted: self._on_fault,
            events.ReplicaKilled: self._on_killed,
            events.ReplicaRestarted: self._on_restarted,
            events.Violated: self._on_violated,
            events.Crashed: self._on_crashed,
        }
        self._pipeline: PipelineStages | None = None
        if deployment.layouts["prefill"].pp_size > 1:
            self._pipeline = PipelineStages(deployment, self.report)

    # What a world tells it

    def observe(self, at_ns: int, node: int, event: Event) -> None:
        self.catch_up()
        self._judge([(at_ns, node, event)])

    def catch_up(self) -> None:
        """Judge the backlog, up to a finding. Everything that asks or tells the judge does."""
        if self.backlog:
            backlog = self.backlog.copy()
            self.backlog.clear()
            if not self.finding:
                self._judge(backlog)

    def _judge(self, batch: list[Stamped]) -> None:
        if self._is_patched:
            self.pieces_run.update(e.piece for _, _, e in batch if type(e) is events.PieceRan)
            batch = [stamped for stamped in batch if type(stamped[2]) is not events.PieceRan]
        if self._silenced:
            batch = [stamped for stamped in batch if stamped[1] not in self._silenced]
        history, handlers, count = self.history, self._handlers, self.history.count
        history.page += batch
        self._unjudged = iter(batch)
        for at_ns, node, event in self._unjudged:
            handlers[type(event)](at_ns, node, event)
        for observer in self._observers:
            for stamped in batch[: history.count - count]:
                observer(*stamped)
        if len(history.page) >= PAGE_EVENTS:
            history.turn_page()

    def report(self, finding: Finding) -> None:
        self.catch_up()
        if self.finding:
            return
        self.finding = finding
        for _ in self._unjudged:  # the run ends here, so the rest of the batch never happened
            self.history.page.pop()
        finding.timeline = finding.timeline or self.history.timeline(finding.requests)
        if finding.verdict == "divergence" or finding.waits:
            difference = self.history.first_difference()
            finding.details += [difference] if difference else []

    def suspect(self, finding: Finding) -> None:
        """A finding that the run survives. It stands if nothing worse is found by the end."""
        if not self._lesser_finding:
            finding.timeline = self.history.timeline(finding.requests)
            self._lesser_finding = finding

    def busy(self, from_ns: int, until_ns: int, is_one_step: bool = True) -> None:
        """A forward pass or a write is under way, which excuses a timeout."""
        progress = self._progress
        if from_ns > progress.busy_until_ns:
            self.catch_up()  # it must not excuse one that came before it
        if until_ns > progress.busy_until_ns:
            progress.busy_until_ns = until_ns
        if until_ns - from_ns > progress.longest_work_ns:
            progress.longest_work_ns = until_ns - from_ns
        if is_one_step and until_ns - from_ns > progress.longest_step_ns:
            progress.longest_step_ns = until_ns - from_ns

    def misread(self, misread: Misread) -> None:
        self.catch_up()
        self._tokens.on_misread(misread, self.clock())

    def mismatch(self, mechanism: str, calls: dict[int, str], rids: Sequence[int]) -> None:
        """Ranks met in one collective with different calls, which are given by node."""
        told = [f"{self.deployment.name(node)} is in {calls[node]}" for node in sorted(calls)]
        self.report(
            Finding(
                verdict="divergence",
                summary=", but ".join(told),
                mechanism=f"{self.deployment.place(min(calls)).role}: {mechanism}",
                requests=list(dict.fromkeys(rids))[:8],
            )
        )

    def hang(
        self, now_ns: int, waits: list[Wait], stuck: list[Stuck], is_spinning: bool = False
    ) -> None:
        self.catch_up()
        if waits:
            self.report(hangs.blocked(waits, stuck))
        elif leak := self._ownership.leak(self._progress.live):
            leak.stuck = stuck[:8]
            self.report(leak)
        else:
            controls = len(self._controls.unanswered)
            self.report(hangs.starved(stuck, self.ledger.unresolved, is_spinning, controls))

    def explain_stall(self, look: Look) -> None:
        """For a world that cannot be looked at until it has heard of the stall."""
        since_ns = self._stalls.quiet_since_ns
        if self.finding and self.finding.verdict == "stall" and since_ns is not None:
            waits, stuck = look(since_ns)
            self.finding.stuck = stuck[: hangs.STUCK_SHOWN]
            if waits:
                self.finding = None
                self.report(hangs.blocked(waits, stuck))

    def recheck_tokens(self) -> None:
        """Without a record of memory, a wrong token shows only once its request has ended.

        One that was streamed before something else stopped the run is still the first thing wrong.
        """
        self.catch_up()
        if (later := self.finding) and not later.mechanism.startswith("wrong "):
            self.finding = None
            for rid, request in self.ledger.requests.items():
                self._tokens.check_values(rid, request, self.ledger.records[rid].tokens or [])
            self.finding = self.finding or later

    def give_up(self, why: str) -> None:
        self.report(Finding(verdict="inconclusive", summary=why, mechanism=CUT_OFF))

    # What a world asks

    def last_progress_ns(self) -> int:
        self.catch_up()
        return self._progress.last_ns

    @property
    def faults_end_ns(self) -> int:
        self.catch_up()
        return self._excuses.end_ns

    @property
    def patience_ns(self) -> int:
        return self._progress.patience_ns

    def work_seen(self) -> tuple[int, int]:
        """It grows while requests pour in, even within one instant."""
        return len(self.ledger.records), len(self._progress.live)

    def is_idle(self) -> bool:
        self.catch_up()
        return not (
            self.ledger.unresolved
            or self._progress.live
            or self._ownership.holdings
            or self._controls.unanswered
        )

    def settled(self) -> bool:
        self.catch_up()
        return self._has_workload_ended and self.is_idle()

    def overdue(self, now_ns: int) -> bool:
        self.catch_up()
        quiet_ns = now_ns - max(self._progress.last_ns, self._excuses.end_ns)
        return quiet_ns > self._progress.patience_ns and not self.is_idle()

    def close(self) -> None:
        """The last checks: those that needed every node's events."""
        if self._is_closed:
            return
        self.catch_up()
        self._is_closed = True
        self._silenced = set(range(len(self.deployment.places) + 1))
        for rid, request in list(self.ledger.requests.items()):
            if self.finding:
                return
            if rid in self.ledger.resolved_ns:
                self._stalls.check_failure(rid, request)
            self._check_output(rid)
        if not self.settled():
            self.give_up("the run was stopped before every request had ended")
        if self._view.tells_all and not self.finding:
            self._controls.check_flushes()
            if self._controls.was_unannounced:
                self._blindness.not_told_of("control requests")
            if not self._has_killed:
                any_abort_seen = bool(self._lingering.abort_seen)
                self._blindness.check_end(self.ledger, self._excuses.given_up, any_abort_seen)
        if self._lesser_finding:
            self.report(self._lesser_finding)

    def conclude(self, now_ns: int = 0) -> Run:
        self.close()
        records = [record for record in self.ledger.records.values() if record.arrived_ns >= 0]
        records.sort(key=lambda record: (record.id, record.sample))
        result = Result(
            verdict=self.finding.verdict if self.finding else "ok",
            finding=self.finding,
            backend=self._view.backend,
            digest=self.history.digest(),
            events=self.history.count,
            skipped_checks=list(self._view.skipped_checks),
            notes=self.notes
            + self._moves.notes()
            + [
                f"fault {index} ({fault.__struct_config__.tag}) never took effect"
                for index, fault in enumerate(self.deployment.scenario.faults)
                if index not in self._excuses.started
            ],
            **summarise(records, self.ledger.gaps, self._view.has_tokens, self._life_cycle),
        )
        return Run(result, records, self._life_cycle, frozenset(self.pieces_run))

    # Events that concern several checks

    def _on_submitted(self, at_ns: int, node: int, event: events.Submitted) -> None:
        self.ledger.on_submitted(at_ns, event)
        self._progress.on_submitted(at_ns, event.request)

    def _on_resolved(self, at_ns: int, node: int, event: events.Resolved) -> None:
        self.ledger.on_resolved(at_ns, event)
        self._progress.last_ns = at_ns
        record = self.ledger.records[event.rid]
        self.resolved += not record.sample
        request = self.ledger.requests.get(event.rid)
        # Out of order, its last tokens may not have been seen yet; `close` checks those.
        is_final = event.outcome == "completed" and self._view.is_in_order
        if is_final:
            self._lingering.check_completion(event.rid, at_ns)
            if not self._has_completed and self._view.tells_all:
                self._blindness.check_first_completion(self.history.recent)
            self._has_completed = True
        if request and (
            is_final or record.output_tokens >= min(request.output_tokens, request.max_new_tokens)
        ):
            self._check_output(event.rid)

    def _check_output(self, rid: int) -> None:
        record, request = self.ledger.records[rid], self.ledger.requests[rid]
        self._tokens.check_values(rid, request, record.tokens or [])
        if record.outcome == "completed":
            del self.ledger.requests[rid]
            expected = min(request.output_tokens, request.max_new_tokens)
            # A scheduler may cut short an output that would not fit.
            if record.output_tokens > expected or (
                record.output_tokens < expected and fits_easily(request, self.deployment)
            ):
                self._tokens.wrong_length(rid, record.output_tokens, expected)

    def _on_workload_ended(self, at_ns: int, node: int, event: Event) -> None:
        self._has_workload_ended = True
        self.on_workload_end()

    def _on_moved(self, at_ns: int, node: int, event: events.Moved) -> None:
        progress, rid, queue = self._progress, event.rid, event.queue
        key, queue_of = (node, rid), self._moves.queue_of
        origin = queue_of.pop(key, "")
        if (origin, queue) not in self._legal_moves:
            self._moves.on_undeclared(node, rid, origin, queue)
        if queue in self._final_queues:
            progress.live.pop(key, None)
            if self._pipeline:
                self._pipeline.on_done(node, rid)
            progress.last_ns = at_ns
            if self._thrashing.futile:
                del self._thrashing.futile[node]
            if self._ownership.aborted:
                self._ownership.aborted.discard(key)
        else:
            queue_of[key] = queue
            # Going round the same queues again is no progress.
            visited = progress.live.setdefault(key, [])
            if queue not in visited:
                visited.append(queue)
                progress.last_ns = at_ns
        if leader := self._leaders.get(node):
            self.ledger.on_leader_moved(at_ns, leader, rid, origin, queue)

    def _on_launched(self, at_ns: int, node: int, event: events.Launched) -> None:
        self._progress.on_launched(at_ns, event)
        if self._thrashing.emptied:
            self._thrashing.emptied.pop(node, None)
        if self._pipeline:
            self._pipeline.on_launched(node, event)

    def _on_first_held(self, node: int, pool: str, rid: int) -> None:
        if self._thrashing.emptied and pool == "pages":
            self._thrashing.on_pages_taken(node, rid)

    def _on_all_freed(self, at_ns: int, node: int, pool: str, rid: int) -> None:
        record = self.ledger.records.get(rid)
        if record and record.outcome != "unfinished" and self._view.is_in_order:
            self._lingering.check(at_ns, node, rid, pool)
        elif record and record.retractions and pool == "pages":
            self._thrashing.emptied.setdefault(node, set()).add(rid)

    def _on_pool_reset(self, at_ns: int, node: int, event: events.PoolReset) -> None:
        self._ownership.on_pool_reset(at_ns, node, event)
        self._controls.resets[node] += event.pool == "pages"

    def _on_write_started(self, at_ns: int, node: int, event: events.WriteStarted) -> None:
        self._blindness.writes_out += 1

    def _on_write_ended(self, at_ns: int, node: int, event: events.WriteEnded) -> None:
        self._blindness.writes_out -= 1
        self._lingering.last_write_ns = at_ns

    def _on_abort_seen(self, at_ns: int, node: int, event: events.AbortSeen) -> None:
        self._ownership.on_abort_seen(at_ns, node, event)
        self._lingering.abort_seen.add((node, event.rid))

    def _on_timed_out(self, at_ns: int, node: int, event: events.TimedOut) -> None:
        self._stalls.on_timed_out(at_ns, node, event)
        if event.rid in self.ledger.resolved_ns and self._view.is_in_order:
            self._lingering.check(at_ns, node, event.rid, f"its {event.timer} timer running")

    def _on_fault(self, at_ns: int, node: int, event: events.FaultStarted) -> None:
        self._excuses.on_fault(at_ns, node, event)
        match self.deployment.scenario.faults[event.index]:
            case faults.LoseMessage(message="control"):
                self._controls.on_lost()
            case faults.DuplicateMessage(message="control"):
                self._controls.on_duplicated()

    def _on_first_token(self, at_ns: int, node: int, event: events.FirstToken) -> None:
        self._progress.last_ns = at_ns
        self.ledger.on_first_token(at_ns, event, self._view.has_tokens)
        self._tokens.check_spoiled(self.ledger.records)
        self._tokens.check_first(event, self.ledger.requests.get(event.rid))

    def _on_streamed(self, at_ns: int, node: int, event: events.Streamed) -> None:
        self._progress.last_ns = at_ns
        self.ledger.on_streamed(at_ns, event)
        if self._tokens.spoiled:
            self._tokens.check_spoiled(self.ledger.records)

    def _on_reached(self, at_ns: int, node: int, event: events.Reached) -> None:
        if event.point == "socket_full":
            self._excuses.socket_full_ns = at_ns

    def _on_control_sent(self, at_ns: int, node: int, event: events.ControlSent) -> None:
        self._controls.on_sent(at_ns, event, self._silenced)

    def _on_killed(self, at_ns: int, node: int, event: events.ReplicaKilled) -> None:
        nodes = {place.node for place in self.deployment.replica(event.role, event.replica)}
        self._silenced |= nodes
        self._ownership.forget(nodes)
        self._moves.forget(nodes)
        if self._pipeline:
            self._pipeline.forget(nodes)
        self._progress.forget(nodes)
        self._excuses.on_killed(at_ns, event.role, event.replica)
        self._has_killed = True
        self._controls.forget(nodes)

    def _on_restarted(self, at_ns: int, node: int, event: events.ReplicaRestarted) -> None:
        self._silenced -= {
            place.node for place in self.deployment.replica(event.role, event.replica)
        }
        self._excuses.on_restarted(at_ns, event.role, event.replica)

    def _on_violated(self, at_ns: int, node: int, event: events.Violated) -> None:
        detail = f": {event.detail}" if event.detail else ""
        self.report(
            Finding(
                verdict=cast(Verdict, event.verdict),
                summary=f"{self.deployment.name(node)} broke {event.invariant!r}{detail}",
                mechanism=f"invariant: {event.invariant}",
            )
        )

    def _on_crashed(self, at_ns: int, node: int, event: events.Crashed) -> None:
        kind = event.error.partition(":")[0]
        where = event.traceback[-1] if event.traceback else "an unknown place"
        self.report(
            Finding(
                verdict="livelock" if kind == "Stopped" else "crash",
                summary=f"{self.deployment.name(node)} raised {event.error}".rstrip(": ")
                + f" at {where}",
                mechanism=f"{kind} in {where.rpartition(' ')[2]}",
                details=list(event.traceback),
            )
        )
