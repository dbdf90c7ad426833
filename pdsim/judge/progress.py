"""Whether requests move, and whether one that failed had a reason to.

Blind spots: a fault on any rank or link excuses every request that is open while it lasts, and a
timeout is excused by any progress in its second half, even on another replica.
"""

from collections.abc import Callable, Container, Sequence

from pdsim.core.events import FaultStarted, Launched, TimedOut
from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.keys import ns_from_s
from pdsim.core.request import Request, request_of, rid_label
from pdsim.judge import hangs
from pdsim.judge.ledger import Ledger
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment

_HARMLESS = (faults.FlushCache, faults.HealthCheck, faults.BlockingSends)
_FOREVER = 1 << 62

# Where a world can tell at once: the tasks blocked since a given time, and where requests stand.
Look = Callable[[int], tuple[list[Wait], list[Stuck]]]


class Progress:
    def __init__(
        self, deployment: Deployment, ledger: Ledger, report: Callable[[Finding], None], look: Look
    ) -> None:
        self.last_ns = 0
        self.faults_end_ns = 0
        self.quiet_since_ns: int | None = None  # once a timeout has ended a silence
        self.started_faults: set[int] = set()
        self.excused: set[int] = set()  # request ids that a live client or router interfered with
        # The queues that each request has been in, on each rank that knows it.
        self.live: dict[tuple[int, int], list[str]] = {}
        self._deployment = deployment
        self._ledger = ledger
        self._report = report
        self._look = look
        timeouts = deployment.scenario.timeouts
        self._http_ns = ns_from_s(timeouts.http_s)
        self._latency_ns = round(deployment.scenario.link.latency_us * 1000) + 1
        heartbeat_s = timeouts.heartbeat_interval_s + timeouts.http_s
        self._timers_ns = 8 * self._latency_ns + ns_from_s(
            timeouts.bootstrap_s
            + 2 * timeouts.waiting_s
            + heartbeat_s * (timeouts.heartbeat_max_failures + 1)
        )
        self.busy_until_ns = self.longest_work_ns = 0
        self._prefill_credit = 0  # tokens that may yet be computed for the first time
        self._touched: set[int] = set()  # request ids
        self._given_up: dict[int, int] = {}  # when, by their clients; it excuses no other request
        self._timed_out: dict[int, set[str]] = {}  # the roles on which each rid did
        self._windows: list[list[int]] = []  # in which every open request is touched
        self._outages: dict[tuple[str, int], list[int]] = {}
        self._network_upset_ns = -1  # until when messages or clocks could not be trusted

    @property
    def patience_ns(self) -> int:
        """Longer than any chain of timeouts, so that all that can finish has."""
        return self._timers_ns + 2 * self.longest_work_ns

    def is_overdue(self, now_ns: int) -> bool:
        return now_ns - max(self.last_ns, self.faults_end_ns) > self.patience_ns

    def on_submitted(self, at_ns: int, request: Request) -> None:
        self.last_ns = at_ns
        ranks = self._deployment.layouts["prefill"].world_size
        self._prefill_credit += request.input_tokens * request.samples * ranks

    def on_launched(self, at_ns: int, node: int, event: Launched) -> None:
        if event.kind == "prefill":
            self._prefill_credit -= event.tokens
            if self._prefill_credit >= 0:
                self.last_ns = at_ns

    # Faults

    def on_fault(self, at_ns: int, node: int, event: FaultStarted) -> None:
        fault, end_ns = self._deployment.scenario.faults[event.index], at_ns + event.for_ns
        self.started_faults.add(event.index)
        if isinstance(fault, _HARMLESS):
            return
        if isinstance(fault, faults.Partition | faults.FailLookup):
            end_ns += 2 * self._http_ns  # a call that began in it must time out and back off
        self.faults_end_ns = max(self.faults_end_ns, end_ns)
        if isinstance(fault, faults.Abort):
            self._given_up.setdefault(fault.request, at_ns)
        elif event.rid >= 0:
            self._touched.add(request_of(event.rid))
        else:
            self._windows.append([at_ns, end_ns])
        if not isinstance(fault, faults.Pause | faults.Slow):
            self.on_network_upset(end_ns)

    def on_network_upset(self, until_ns: int) -> None:
        self._network_upset_ns = max(self._network_upset_ns, until_ns)

    def on_killed(self, at_ns: int, replica: tuple[str, int], nodes: Container[int]) -> None:
        self.live = {key: queues for key, queues in self.live.items() if key[0] not in nodes}
        self._outages[replica] = [at_ns, _FOREVER]
        self._windows.append(self._outages[replica])

    def on_restarted(self, at_ns: int, replica: tuple[str, int]) -> None:
        if outage := self._outages.pop(replica, None):
            outage[1] = at_ns

    def is_touched(self, rid: int, now_ns: int) -> bool:
        if request_of(rid) in self.excused:
            return True
        arrived_ns = self._ledger.records[rid].arrived_ns
        return request_of(rid) in self._touched or any(
            start_ns <= now_ns and arrived_ns <= end_ns for start_ns, end_ns in self._windows
        )

    # Stalls

    def on_timed_out(self, at_ns: int, node: int, event: TimedOut) -> None:
        rid, record = event.rid, self._ledger.records[event.rid]
        role = self._deployment.place(node).role if node else "router"
        roles = self._timed_out.setdefault(rid, set())
        if role in roles or request_of(rid) in self._given_up:
            return
        roles.add(role)
        ran_out = f"timed out on {self._deployment.name(node)} ({event.timer} timer)"
        age_ns = at_ns - record.arrived_ns
        if record.arrived_ns >= 0 and age_ns < event.waited_ns // 2:
            if not self.is_touched(rid, at_ns):
                summary = f"{ran_out} only {age_ns / 1e6:.3f} ms after it arrived"
                self._stall(rid, summary, f"{role}'s {event.timer} timer runs out early")
            return
        life_cycle = self._deployment.life_cycle
        handed_over_ns = self._stage_end_ns(rid, life_cycle.handed_over)
        if (
            role == "decode"
            and 0 <= handed_over_ns < at_ns - event.late_ns - self._latency_ns
            and self._network_upset_ns < record.arrived_ns
            and rid in self._ledger.unresolved
            and self._stage_end_ns(rid, life_cycle.collected) < 0
        ):
            summary = f"{ran_out}, though prefill had delivered it at {handed_over_ns / 1e6:.3f} ms"
            self._stall(rid, summary, f"{role} times out a finished transfer")
            return
        active_ns = max(self.last_ns, self.busy_until_ns, self.faults_end_ns)
        if at_ns - active_ns - 4 * self._latency_ns < event.waited_ns // 2:
            return
        if not any(self.is_touched(each, at_ns) for each in {rid, *(key[1] for key in self.live)}):
            self.quiet_since_ns = at_ns - event.waited_ns // 2
            waits, stuck = self._look(self.quiet_since_ns)
            if waits:
                # The timeout is only the first sign of a scheduler that is blocked elsewhere.
                self._report(hangs.blocked(waits, stuck))
                return
            summary = f"{ran_out}, though nothing had run since {active_ns / 1e6:.3f} ms"
            mechanism = f"{role} moves only by its {event.timer} timeout"
            self._stall(rid, summary, mechanism + self._other_side(rid, role), stuck)

    def _stage_end_ns(self, rid: int, stage: str | None) -> int:
        if stage is None:
            return -1
        return self._ledger.records[rid].stage_ends_ns[
            self._deployment.life_cycle.stage_index[stage]
        ]

    def _other_side(self, rid: int, role: str) -> str:
        """What the request's other half was doing, which is what tells such stalls apart."""
        queues = {visited[-1] for (_, each), visited in self.live.items() if each == rid}
        if others := sorted(queue for queue in queues if not queue.startswith(role)):
            return f", with its other half in: {', '.join(others)}"
        has_timed_out = len(self._timed_out[rid]) > 1
        return ", after its other half " + ("timed out" if has_timed_out else "had gone")

    def check_failure(self, rid: int, request: Request) -> None:
        """For a request that did not complete."""
        record = self._ledger.records[rid]
        if self.is_touched(rid, self._ledger.resolved_ns[rid]) or rid in self._timed_out:
            return
        if request_of(rid) in self._given_up:
            return
        if record.outcome == "rejected" and not self.fits_easily(request):
            return
        if record.outcome == "failed" and request.reject_first_token:
            return
        was = "failed" if record.outcome == "failed" else f"was {record.outcome}"
        cause = "".join(char for char in record.reason if not char.isdigit())
        self._stall(rid, f"{was} ({record.reason})", f"a request {was} for no fault: {cause}")

    def check_completion(self, rid: int, at_ns: int) -> None:
        """An abort may lose the race with the steps that are under way, but with no later one."""
        given_up_ns = self._given_up.get(request_of(rid), _FOREVER)
        race_ns = 3 * self.longest_work_ns + 8 * self._latency_ns
        if at_ns - given_up_ns > race_ns and not self.is_touched(rid, at_ns):
            self._report(
                Finding(
                    verdict="leak",
                    summary=f"{rid_label(rid)} ran to its end, "
                    f"though its client gave up at {given_up_ns / 1e6:.3f} ms",
                    mechanism="router loses an abort",
                    requests=[rid],
                )
            )

    def fits_easily(self, request: Request) -> bool:
        """By more than the few tokens that any scheduler keeps back."""
        deployment, scenario = self._deployment, self._deployment.scenario
        prefill, decode = (
            each.pages * scenario.page_size for each in deployment.capacities.values()
        )
        tokens = request.input_tokens + 8
        growth = max(request.max_new_tokens, scenario.decode.num_reserved_decode_tokens)
        return (
            tokens + request.max_new_tokens <= deployment.model.context_length
            and tokens <= prefill
            and tokens + growth <= decode
        )

    def _stall(self, rid: int, what: str, mechanism: str, stuck: Sequence[Stuck] = ()) -> None:
        summary = f"{rid_label(rid)} {what}, and no fault accounts for that"
        shown = list(stuck[: hangs.STUCK_SHOWN])
        self._report(
            Finding(
                verdict="stall", summary=summary, mechanism=mechanism, requests=[rid], stuck=shown
            )
        )
