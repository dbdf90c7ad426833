"""Whether a request that timed out or failed had a reason to.

Blind spot: a timeout is excused by any work in its second half on the replicas that can reach it.
"""

from collections.abc import Callable, Sequence

from pdsim.core.events import (
    FirstToken,
    Launched,
    Moved,
    Streamed,
    TimedOut,
    WriteEnded,
    WriteStarted,
)
from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.pages import round_up
from pdsim.core.request import Request, request_of, rid_label
from pdsim.judge import hangs
from pdsim.judge.excuses import FOREVER, Excuses
from pdsim.judge.history import History
from pdsim.judge.ledger import Ledger
from pdsim.judge.progress import Progress
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment

_WORK = (Moved, Launched, FirstToken, Streamed, WriteStarted, WriteEnded)

# Where a world can tell at once: the tasks blocked since a given time, and where requests stand.
Look = Callable[[int], tuple[list[Wait], list[Stuck]]]


class Stalls:
    def __init__(
        self,
        deployment: Deployment,
        ledger: Ledger,
        progress: Progress,
        excuses: Excuses,
        history: History,
        report: Callable[[Finding], None],
        look: Look,
        suspect: Callable[[Finding], None],  # for a finding that the run survives
    ) -> None:
        self.quiet_since_ns: int | None = None  # once a timeout has ended a silence
        self._deployment = deployment
        self._ledger = ledger
        self._progress = progress
        self._excuses = excuses
        self._history = history
        self._report = report
        self._look = look
        self._suspect = suspect
        self._timed_out: dict[int, set[str]] = {}  # the roles on which each rid did
        self._first_timeout_ns: dict[int, int] = {}

    def on_timed_out(self, at_ns: int, node: int, event: TimedOut) -> None:
        rid, record, excuses = event.rid, self._ledger.records[event.rid], self._excuses
        role = self._deployment.place(node).role if node else "router"
        roles = self._timed_out.setdefault(rid, set())
        self._first_timeout_ns[rid] = min(at_ns, self._first_timeout_ns.get(rid, at_ns))
        if role in roles or request_of(rid) in excuses.given_up:
            return
        roles.add(role)
        ran_out = f"timed out on {self._deployment.name(node)} ({event.timer} timer)"
        age_ns = at_ns - record.arrived_ns
        if record.arrived_ns >= 0 and age_ns < event.waited_ns // 2:
            is_early = age_ns + excuses.clock_gain_ns(rid, at_ns) < event.waited_ns // 2
            if is_early and request_of(rid) not in excuses.excused:
                summary = f"{ran_out} only {age_ns / 1e6:.3f} ms after it arrived"
                self._report(_stall(rid, summary, f"{role}'s {event.timer} timer runs out early"))
        elif role == "decode" and (at := self._delivered_ns(rid, at_ns - event.late_ns)):
            summary = f"{ran_out}, though prefill had delivered it at {at / 1e6:.3f} ms"
            self._report(_stall(rid, summary, f"{role} times out a finished transfer"))
        else:
            self._check_silence(at_ns, role, event, ran_out)

    def check_failure(self, rid: int, request: Request) -> None:
        """For a request that did not complete."""
        record, excuses = self._ledger.records[rid], self._excuses
        resolved_ns = self._ledger.resolved_ns[rid]
        # A timeout has been judged already. One that came after the failure did not cause it.
        if self._first_timeout_ns.get(rid, FOREVER) <= resolved_ns:
            return
        if request_of(rid) in excuses.given_up:
            return
        if record.outcome == "rejected" and not fits_easily(request, self._deployment):
            return
        if record.outcome == "failed" and request.reject_first_token:
            return
        if excuses.explains_failure(rid, resolved_ns):
            return
        was = "failed" if record.outcome == "failed" else f"was {record.outcome}"
        cause = "".join(char for char in record.reason if not char.isdigit())
        self._report(
            _stall(rid, f"{was} ({record.reason})", f"a request {was} for no fault: {cause}")
        )

    def _delivered_ns(self, rid: int, deadline_ns: int) -> int | None:
        """When prefill handed it over, if decode must have heard of that by the deadline."""
        life_cycle, excuses = self._deployment.life_cycle, self._excuses
        record = self._ledger.records[rid]
        if (
            not (life_cycle.handed_over and life_cycle.collected)
            or rid not in self._ledger.unresolved
        ):
            return None
        handed_over_ns = record.stage_ends_ns[life_cycle.stage_index[life_cycle.handed_over]]
        if (
            handed_over_ns < 0
            or record.stage_ends_ns[life_cycle.stage_index[life_cycle.collected]] >= 0
        ):
            return None
        # News reaches a scheduler that is held up, and waits for it there.
        heard_ns = max(handed_over_ns, excuses.delayed_until_ns(rid, faults.Pause, faults.Slow))
        is_known = (
            heard_ns + self._progress.latency_ns < deadline_ns
            and excuses.socket_full_ns < record.arrived_ns
            and not excuses.explains_silence(rid, deadline_ns)
        )
        return handed_over_ns if is_known else None

    def _check_silence(self, at_ns: int, role: str, event: TimedOut, ran_out: str) -> None:
        rid, progress, excuses = event.rid, self._progress, self._excuses
        quiet_since_ns = at_ns - event.waited_ns // 2
        active_ns = max(progress.last_ns, progress.busy_until_ns)
        if apart := excuses.nodes_apart_from(rid):
            near_ns = [
                at
                for at, node, each in self._history.recent
                if node and node not in apart and isinstance(each, _WORK)
            ]
            active_ns = min(active_ns, max(near_ns, default=0) + progress.longest_work_ns)
        is_owed = self._was_owed_renewal(event, quiet_since_ns, at_ns)
        if active_ns + 4 * progress.latency_ns > quiet_since_ns and not is_owed:
            return
        if excuses.delayed_until_ns(rid) + 4 * progress.latency_ns > quiet_since_ns:
            return
        ahead = excuses.neighbours(rid, {rid, *(key[1] for key in progress.live)})
        if any(excuses.explains_silence(each, at_ns) for each in ahead):
            return
        if is_owed:
            summary = f"{ran_out}, though decode had the request and could have ended or renewed it"
            self._suspect(_stall(rid, summary, f"decode lets the {event.timer} run out"))
            return
        self.quiet_since_ns = quiet_since_ns
        waits, stuck = self._look(quiet_since_ns)
        if waits:
            # The timeout is only the first sign of a scheduler that is blocked elsewhere.
            self._report(hangs.blocked(waits, stuck))
            return
        summary = f"{ran_out}, though nothing had run since {active_ns / 1e6:.3f} ms"
        mechanism = f"{role} moves only by its {event.timer} timeout"
        self._report(_stall(rid, summary, mechanism + self._other_side(rid, role), stuck))

    def _was_owed_renewal(self, event: TimedOut, since_ns: int, at_ns: int) -> bool:
        """Whether decode has had the request since then, and no clock or socket is to blame."""
        life_cycle, excuses = self._deployment.life_cycle, self._excuses
        stage, record = life_cycle.renewed_after.get(event.timer), self._ledger.records[event.rid]
        return (
            stage is not None
            and event.rid in self._ledger.unresolved
            and 0 <= record.stage_ends_ns[life_cycle.stage_index[stage]] < since_ns
            and excuses.socket_full_ns < record.arrived_ns
            and excuses.clock_gain_ns(event.rid, at_ns) < event.waited_ns // 4
        )

    def _other_side(self, rid: int, role: str) -> str:
        """What the request's other half was doing, which is what tells such stalls apart."""
        queues = {visited[-1] for (_, each), visited in self._progress.live.items() if each == rid}
        if others := sorted(queue for queue in queues if not queue.startswith(role)):
            return f", with its other half in: {', '.join(others)}"
        if self._ledger.records[rid].outcome == "rejected":
            return ", after its other half was rejected"
        has_timed_out = len(self._timed_out[rid]) > 1
        return ", after its other half " + ("timed out" if has_timed_out else "had gone")


def _stall(rid: int, what: str, mechanism: str, stuck: Sequence[Stuck] = ()) -> Finding:
    summary = f"{rid_label(rid)} {what}, and no fault accounts for that"
    shown = list(stuck[: hangs.STUCK_SHOWN])
    return Finding(
        verdict="stall", summary=summary, mechanism=mechanism, requests=[rid], stuck=shown
    )


def fits_easily(request: Request, deployment: Deployment) -> bool:
    """By more than the few tokens and the page that any scheduler keeps back."""
    scenario = deployment.scenario
    prefill, decode = (each.pages * scenario.page_size for each in deployment.capacities.values())
    size = scenario.page_size
    tokens = round_up(request.input_tokens, size) + 8 + size * (size > 1)
    growth = max(request.max_new_tokens, scenario.decode.num_reserved_decode_tokens)
    growth += deployment.step_tokens - 1
    if "window" in deployment.features:
        windows = min(each.window_tokens for each in deployment.capacities.values())
        chunk = scenario.prefill.chunked_prefill_size
        reach = deployment.window_tokens + (chunk if chunk > 0 else tokens) + 2 * size
        if min(tokens + growth, reach) + 2 * deployment.step_tokens > windows:
            return False
    return (
        tokens + request.max_new_tokens <= deployment.model.context_length
        and tokens <= prefill
        and tokens + growth <= decode
    )
