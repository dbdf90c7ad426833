"""The judge's checks, and which of them each event concerns."""

from collections.abc import Callable
from typing import Any, cast

from pdsim.core import events
from pdsim.core.events import Event
from pdsim.core.findings import Finding, Verdict
from pdsim.core.request import Request
from pdsim.judge.blindness import Blindness
from pdsim.judge.controls import Controls
from pdsim.judge.excuses import Excuses
from pdsim.judge.history import History
from pdsim.judge.ledger import Ledger
from pdsim.judge.moves import Moves
from pdsim.judge.ownership import Ownership
from pdsim.judge.pipeline import PipelineStages
from pdsim.judge.progress import Progress
from pdsim.judge.stalls import Look, Stalls, fits_easily
from pdsim.judge.tokens import Tokens
from pdsim.judge.view import WorldView
from pdsim.judge.waste import Lingering, Thrashing
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment


class Checks:
    def __init__(
        self,
        deployment: Deployment,
        view: WorldView,
        history: History,
        report: Callable[[Finding], None],
        suspect: Callable[[Finding], None],  # for a finding that the run survives
        look: Look,
        on_workload_end: Callable[[], None],
    ) -> None:
        self.deployment = deployment
        self.ledger = ledger = Ledger(deployment.life_cycle)
        self.resolved = 0
        self._view = view
        self._history = history
        self._report = report
        self._on_workload_end = on_workload_end
        self._life_cycle = deployment.life_cycle
        self._legal_moves, self._final_queues = (
            self._life_cycle.moves,
            self._life_cycle.final_queues,
        )
        self.moves = Moves(deployment, report)
        self.ownership = Ownership(deployment, report, self._on_first_held, self._on_all_freed)
        self.progress = progress = Progress(deployment)
        self.excuses = excuses = Excuses(deployment, ledger, progress.latency_ns)
        self.stalls = Stalls(
            deployment,
            ledger,
            progress,
            excuses,
            history,
            report,
            look,
            suspect,
        )
        self._lingering = Lingering(
            deployment, ledger, progress, excuses, suspect, view.failed_write_hold_ns
        )
        self._thrashing = Thrashing(deployment, suspect)
        self.controls = Controls(deployment, progress, suspect)
        self._blindness = Blindness(suspect)
        self._has_completed = self._has_killed = False
        self.tokens = Tokens(deployment, view.has_tokens, history, report)
        self._leaders = {place.node: place for place in deployment.places if place.is_leader}
        self.silenced: set[int] = set()  # the dead, and after `close` all
        self.has_workload_ended = False
        self.handlers: dict[type, Callable[[int, int, Any], None]] = {
            events.Submitted: self._on_submitted,
            events.Resolved: self._on_resolved,
            events.WorkloadEnded: self._on_workload_ended,
            events.Moved: self._on_moved,
            events.FirstToken: self._on_first_token,
            events.Streamed: self._on_streamed,
            events.Launched: self._on_launched,
            events.Acquired: self.ownership.on_acquired,
            events.Released: self.ownership.on_released,
            events.Cached: self.ownership.on_cached,
            events.PoolReset: self._on_pool_reset,
            events.WriteStarted: self._on_write_started,
            events.WriteEnded: self._on_write_ended,
            events.ReadStarted: self._on_write_started,
            events.ReadEnded: self._on_write_ended,
            events.AbortSeen: self._on_abort_seen,
            events.TimedOut: self._on_timed_out,
            events.Reached: self._on_reached,
            events.Counted: ledger.on_counted,
            events.ControlSent: self._on_control_sent,
            events.ControlAnswered: self.controls.on_answered,
            events.FaultStarted: self._on_fault,
            events.ReplicaKilled: self._on_killed,
            events.ReplicaRestarted: self._on_restarted,
            events.Violated: self._on_violated,
            events.Crashed: self._on_crashed,
        }
        self._pipeline: PipelineStages | None = None
        if deployment.layouts["prefill"].pp_size > 1:
            self._pipeline = PipelineStages(deployment, report)

    # At the end

    def check_request(self, rid: int, request: Request) -> None:
        if rid in self.ledger.resolved_ns:
            self.stalls.check_failure(rid, request)
        self._check_output(rid)

    def check_all_was_told(self) -> None:
        self.controls.check_flushes()
        if self.controls.was_unannounced:
            self._blindness.not_told_of("control requests")
        if not self._has_killed:
            any_abort_seen = bool(self._lingering.abort_seen)
            self._blindness.check_end(self.ledger, self.excuses.given_up, any_abort_seen)

    # Events that concern several checks

    def _on_submitted(self, at_ns: int, node: int, event: events.Submitted) -> None:
        self.ledger.on_submitted(at_ns, event)
        self.progress.on_submitted(at_ns, event.request)

    def _on_resolved(self, at_ns: int, node: int, event: events.Resolved) -> None:
        self.ledger.on_resolved(at_ns, event)
        self.progress.last_ns = at_ns
        record = self.ledger.records[event.rid]
        self.resolved += not record.sample
        request = self.ledger.requests.get(event.rid)
        # Out of order, its last tokens may not have been seen yet; `close` checks those.
        is_final = event.outcome == "completed" and self._view.is_in_order
        if is_final:
            self._lingering.check_completion(event.rid, at_ns)
            if not self._has_completed and self._view.tells_all:
                self._blindness.check_first_completion(self._history.take_kinds())
            self._has_completed = True
        if request and (
            is_final or record.output_tokens >= min(request.output_tokens, request.max_new_tokens)
        ):
            self._check_output(event.rid)

    def _check_output(self, rid: int) -> None:
        record, request = self.ledger.records[rid], self.ledger.requests[rid]
        self.tokens.check_values(rid, request, record.tokens or [])
        if record.outcome == "completed":
            del self.ledger.requests[rid]
            expected = min(request.output_tokens, request.max_new_tokens)
            # A scheduler may cut short an output that would not fit.
            if record.output_tokens > expected or (
                record.output_tokens < expected and fits_easily(request, self.deployment)
            ):
                self.tokens.wrong_length(rid, record.output_tokens, expected)

    def _on_workload_ended(self, at_ns: int, node: int, event: Event) -> None:
        self.has_workload_ended = True
        self._on_workload_end()

    def _on_moved(self, at_ns: int, node: int, event: events.Moved) -> None:
        progress, rid, queue = self.progress, event.rid, event.queue
        key, queue_of = (node, rid), self.moves.queue_of
        origin = queue_of.pop(key, "")
        if (origin, queue) not in self._legal_moves:
            self.moves.on_undeclared(node, rid, origin, queue)
        if queue in self._final_queues:
            progress.live.pop(key, None)
            if self._pipeline:
                self._pipeline.on_done(node, rid)
            progress.last_ns = at_ns
            if self._thrashing.futile:
                del self._thrashing.futile[node]
            if self.ownership.aborted:
                self.ownership.aborted.discard(key)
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
        self.progress.on_launched(at_ns, event)
        if self._thrashing.emptied:
            self._thrashing.emptied.pop(node, None)
        if self._pipeline:
            self._pipeline.on_launched(node, event)

    def _on_first_held(self, node: int, pool: str, rid: int) -> None:
        if self._thrashing.emptied and pool == "pages":
            self._thrashing.on_pages_taken(node, rid, self.ledger.priorities)

    def _on_all_freed(self, at_ns: int, node: int, pool: str, rid: int) -> None:
        record = self.ledger.records.get(rid)
        if record and record.outcome != "unfinished" and self._view.is_in_order:
            self._lingering.check(at_ns, node, rid, pool)
        elif record and record.retractions and pool == "pages":
            self._thrashing.emptied.setdefault(node, set()).add(rid)

    def _on_pool_reset(self, at_ns: int, node: int, event: events.PoolReset) -> None:
        self.ownership.on_pool_reset(at_ns, node, event)
        self.controls.resets[node] += event.pool == "pages"

    def _on_write_started(self, at_ns: int, node: int, event: events.WriteStarted) -> None:
        self._blindness.writes_out += 1

    def _on_write_ended(self, at_ns: int, node: int, event: events.WriteEnded) -> None:
        self._blindness.writes_out -= 1
        self._lingering.on_write_ended(at_ns, event)
        if event.ok is None:
            self.excuses.on_write_timed_out(at_ns, event.rid)

    def _on_abort_seen(self, at_ns: int, node: int, event: events.AbortSeen) -> None:
        self.ownership.on_abort_seen(at_ns, node, event)
        self._lingering.abort_seen.add((node, event.rid))

    def _on_timed_out(self, at_ns: int, node: int, event: events.TimedOut) -> None:
        self.stalls.on_timed_out(at_ns, node, event)
        if event.rid in self.ledger.resolved_ns and self._view.is_in_order:
            self._lingering.check(at_ns, node, event.rid, f"its {event.timer} timer running")

    def _on_fault(self, at_ns: int, node: int, event: events.FaultStarted) -> None:
        self.excuses.on_fault(at_ns, node, event)
        match self.deployment.scenario.faults[event.index]:
            case faults.LoseMessage(message="control"):
                self.controls.on_lost()
            case faults.DuplicateMessage(message="control"):
                self.controls.on_duplicated()

    def _on_first_token(self, at_ns: int, node: int, event: events.FirstToken) -> None:
        self.progress.last_ns = at_ns
        self.ledger.on_first_token(at_ns, event, self._view.has_tokens)
        self.tokens.check_spoiled(self.ledger.records)
        self.tokens.check_first(event, self.ledger.requests.get(event.rid))

    def _on_streamed(self, at_ns: int, node: int, event: events.Streamed) -> None:
        self.progress.last_ns = at_ns
        self.ledger.on_streamed(at_ns, event)
        if self.tokens.spoiled:
            self.tokens.check_spoiled(self.ledger.records)

    def _on_reached(self, at_ns: int, node: int, event: events.Reached) -> None:
        if event.point == "socket_full":
            self.excuses.socket_full_ns = at_ns
        elif event.point == "orphan_room_expired":
            self.excuses.on_room_expired(at_ns, event.rid)

    def _on_control_sent(self, at_ns: int, node: int, event: events.ControlSent) -> None:
        self.controls.on_sent(at_ns, event, self.silenced, bool(self.ownership.holdings))

    def _on_killed(self, at_ns: int, node: int, event: events.ReplicaKilled) -> None:
        nodes = {place.node for place in self.deployment.replica(event.role, event.replica)}
        self.silenced |= nodes
        self.ownership.forget(nodes)
        self.moves.forget(nodes)
        if self._pipeline:
            self._pipeline.forget(nodes)
        self.progress.forget(nodes)
        self.excuses.on_killed(at_ns, event.role, event.replica)
        self._has_killed = True
        self.controls.forget(nodes)

    def _on_restarted(self, at_ns: int, node: int, event: events.ReplicaRestarted) -> None:
        self.silenced -= {
            place.node for place in self.deployment.replica(event.role, event.replica)
        }
        self.excuses.on_restarted(at_ns, event.role, event.replica)

    def _on_violated(self, at_ns: int, node: int, event: events.Violated) -> None:
        detail = f": {event.detail}" if event.detail else ""
        self._report(
            Finding(
                verdict=cast(Verdict, event.verdict),
                summary=f"{self.deployment.name(node)} broke {event.invariant!r}{detail}",
                mechanism=f"invariant: {event.invariant}",
            )
        )

    def _on_crashed(self, at_ns: int, node: int, event: events.Crashed) -> None:
        kind = event.error.partition(":")[0]
        where = event.traceback[-1] if event.traceback else "an unknown place"
        self._report(
            Finding(
                verdict="livelock" if kind == "Stopped" else "crash",
                summary=f"{self.deployment.name(node)} raised {event.error}".rstrip(": ")
                + f" at {where}",
                mechanism=f"{kind} in {where.rpartition(' ')[2]}",
                details=list(event.traceback),
            )
        )
