"""The judge: it sees events and the world's record of memory, and keeps the first finding."""

from collections.abc import Callable, Iterator, Sequence

from pdsim.core import events
from pdsim.core.events import Event, Observer
from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.result import Result, Run
from pdsim.judge import hangs
from pdsim.judge.checks import Checks
from pdsim.judge.feature_figures import feature_figures
from pdsim.judge.history import PAGE_EVENTS, History, Stamped
from pdsim.judge.stalls import Look
from pdsim.judge.summary import summarise
from pdsim.judge.tokens import Misread
from pdsim.judge.view import WorldView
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
        self.pieces_run: set[str] = set()
        self.notes = list(deployment.notes)  # and then the world's own, for the result
        self.clock: Callable[[], int] = lambda: 0  # the simulator's, for what is not an event
        self.look: Look = lambda since_ns: ([], [])
        self.on_workload_end: Callable[[], None] = lambda: None
        # Batches are judged faster, so a simulator may append events here in place of `observe`.
        # It must `catch_up` straight after any of the URGENT kinds.
        self.backlog: list[Stamped] = []
        self.history = History(deployment)
        self._view = view
        scenario = deployment.scenario
        self._is_patched = bool(scenario.patches) or scenario.scheduler != "reference"
        self._observers = tuple(observers)
        self._checks = Checks(
            deployment,
            view,
            self.history,
            self.report,
            self.suspect,
            lambda since_ns: self.look(since_ns),
            lambda: self.on_workload_end(),
        )
        self.ledger = self._checks.ledger
        self.excused = self._checks.excuses.excused
        self._progress = self._checks.progress
        self._lesser_finding: Finding | None = None
        self._unjudged: Iterator[Stamped] = iter(())
        self._is_closed = False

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
        if self._checks.silenced:
            batch = [stamped for stamped in batch if stamped[1] not in self._checks.silenced]
        history, handlers, count = self.history, self._checks.handlers, self.history.count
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
        self._checks.tokens.on_misread(misread, self.clock())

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
        elif leak := self._checks.ownership.leak(self._progress.live):
            leak.stuck = stuck[:8]
            self.report(leak)
        else:
            controls = len(self._checks.controls.unanswered)
            self.report(hangs.starved(stuck, self.ledger.unresolved, is_spinning, controls))

    def run_dry(self) -> None:
        """Nothing is left to happen. If a request is open, `hang` will say more in its time."""
        if self.is_idle():
            self.report(hangs.clients_stuck(len(self.ledger.records)))

    def hammered(self, node: int, calls: int, since_ns: int) -> None:
        if self.last_progress_ns() <= since_ns:
            self.report(hangs.hammering(self.deployment.place(node), calls))

    def explain_stall(self, look: Look) -> None:
        """For a world that cannot be looked at until it has heard of the stall."""
        since_ns = self._checks.stalls.quiet_since_ns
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
                self._checks.tokens.check_values(
                    rid, request, self.ledger.records[rid].tokens or []
                )
            self.finding = self.finding or later

    def give_up(self, why: str) -> None:
        self.report(Finding(verdict="inconclusive", summary=why, mechanism=CUT_OFF))

    # What a world asks

    @property
    def resolved(self) -> int:
        return self._checks.resolved

    def last_progress_ns(self) -> int:
        self.catch_up()
        return self._progress.last_ns

    @property
    def faults_end_ns(self) -> int:
        self.catch_up()
        return self._checks.excuses.end_ns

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
            or self._checks.ownership.holdings
            or self._checks.controls.unanswered
        )

    def settled(self) -> bool:
        self.catch_up()
        return self._checks.has_workload_ended and self.is_idle()

    def overdue(self, now_ns: int) -> bool:
        self.catch_up()
        quiet_ns = now_ns - max(self._progress.last_ns, self._checks.excuses.end_ns)
        return quiet_ns > self._progress.patience_ns and not self.is_idle()

    def close(self) -> None:
        """The last checks: those that needed every node's events."""
        if self._is_closed:
            return
        self.catch_up()
        self._is_closed = True
        self._checks.silenced = set(range(len(self.deployment.places) + 1))
        for rid, request in list(self.ledger.requests.items()):
            if self.finding:
                return
            self._checks.check_request(rid, request)
        if not self.settled():
            self.give_up("the run was stopped before every request had ended")
        if self._view.tells_all and not self.finding:
            self._checks.check_all_was_told()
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
            features=feature_figures(self.deployment, self.ledger, records),
            skipped_checks=list(self._view.skipped_checks),
            notes=self.notes
            + self._checks.moves.notes()
            + [
                f"fault {index} ({fault.__struct_config__.tag}) never took effect"
                for index, fault in enumerate(self.deployment.scenario.faults)
                if index not in self._checks.excuses.started
            ],
            **summarise(
                records, self.ledger.gaps, self._view.has_tokens, self.deployment.life_cycle
            ),
        )
        return Run(result, records, self.deployment.life_cycle, frozenset(self.pieces_run))
