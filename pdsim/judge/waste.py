"""Memory that is held long after its request has ended, and work that is thrown away for nothing.

Blind spot: memory may be held for as long as some write, for any request, keeps ending.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from pdsim.core.events import WriteEnded
from pdsim.core.findings import Finding
from pdsim.core.keys import ns_from_s
from pdsim.core.request import request_of, rid_label
from pdsim.judge.excuses import FOREVER, Excuses
from pdsim.judge.ledger import Ledger
from pdsim.judge.progress import Progress
from pdsim.scenario.deployment import Deployment

_LEAST_STEP_NS = 5_000_000  # for iterations in which nothing was launched
_FUTILE_RETRACTIONS = 3


class Lingering:
    def __init__(
        self,
        deployment: Deployment,
        ledger: Ledger,
        progress: Progress,
        excuses: Excuses,
        report: Callable[[Finding], None],
        failed_write_hold_ns: int,
    ) -> None:
        self._failed_write_hold_ns = failed_write_hold_ns
        self.abort_seen: set[tuple[int, int]] = set()  # node and rid
        self._last_write_ns = 0
        self._may_land_until_ns: dict[int, int] = {}  # by rid, for writes that timed out
        self._deployment = deployment
        self._ledger = ledger
        self._progress = progress
        self._excuses = excuses
        self._report = report
        # The news waits for an iteration on each side, and then for the passes already launched.
        # A pipeline takes one lap to vote on it and another to act.
        self._iterations = 2 + 2 * deployment.layouts["prefill"].pp_size

    def on_write_ended(self, at_ns: int, event: WriteEnded) -> None:
        self._last_write_ns = at_ns
        if event.ok is None:
            late_ns = ns_from_s(self._deployment.scenario.timeouts.late_write_s)
            self._may_land_until_ns[event.rid] = at_ns + late_ns
        elif not event.ok and self._failed_write_hold_ns:
            self._may_land_until_ns[event.rid] = at_ns + self._failed_write_hold_ns

    def check(self, at_ns: int, node: int, rid: int, held: str) -> None:
        """A rank lets go of something only now, for a request whose client has its answer."""
        record, excuses = self._ledger.records[rid], self._excuses
        ended_ns = self._ledger.resolved_ns.get(rid, record.last_token_ns)
        grace_ns = self._grace_ns(rid)
        written_ns = max(self._last_write_ns, self._may_land_until_ns.get(rid, 0))
        if at_ns - max(ended_ns, written_ns) <= grace_ns:
            return
        if at_ns - excuses.delayed_until_ns(rid) <= grace_ns or excuses.explains_silence(
            rid, at_ns
        ):
            return
        role = self._deployment.place(node).role if node else "router"
        summary = (
            f"{self._deployment.name(node)} kept {held} for {rid_label(rid)} until "
            f"{(at_ns - ended_ns) / 1e6:.3f} ms after it was {record.outcome}"
        )
        if request_of(rid) not in excuses.given_up:
            mechanism = f"{role} holds memory long after its request has ended"
        elif (node, rid) in self.abort_seen:
            mechanism = f"{role} holds memory long after an abort"
        else:
            mechanism = f"an abort does not reach {role}"
            summary += ", and never heard of the abort"
        self._report(Finding(verdict="leak", summary=summary, mechanism=mechanism, requests=[rid]))

    def check_completion(self, rid: int, at_ns: int) -> None:
        """An abort may lose the race with the steps that are under way, but with no later one."""
        excuses = self._excuses
        given_up_ns = excuses.given_up.get(request_of(rid), FOREVER)
        race_ns = 3 * self._progress.longest_step_ns + 8 * self._progress.latency_ns
        if at_ns - given_up_ns <= race_ns or at_ns - excuses.delayed_until_ns(rid) <= race_ns:
            return
        if not excuses.explains_silence(rid, at_ns):
            self._report(
                Finding(
                    verdict="leak",
                    summary=f"{rid_label(rid)} ran to its end, "
                    f"though its client gave up at {given_up_ns / 1e6:.3f} ms",
                    mechanism="router loses an abort",
                    requests=[rid],
                )
            )

    def _grace_ns(self, rid: int) -> int:
        progress, iterations = self._progress, self._iterations
        if self._excuses.socket_full_ns >= self._ledger.records[rid].arrived_ns:
            # A full socket passes on a message or two in each iteration.
            iterations += 4 * len(self._ledger.records)
        step_ns = max(progress.longest_step_ns, _LEAST_STEP_NS)
        return iterations * step_ns + 16 * progress.latency_ns


class Thrashing:
    """A retraction is futile if its request takes pages again before any batch has run."""

    def __init__(self, deployment: Deployment, report: Callable[[Finding], None]) -> None:
        self.emptied: dict[int, set[int]] = {}  # by node: the rids, since it last launched
        self.futile: Counter[int] = Counter()  # by node, since a request last left it
        self._deployment = deployment
        self._report = report

    def on_pages_taken(self, node: int, rid: int, priorities: Mapping[int, int]) -> None:
        if priorities and node in self.emptied:
            # Those that made room for a more urgent request were retracted for something.
            urgency = priorities.get(request_of(rid), 0)
            self.emptied[node] = {
                each
                for each in self.emptied[node]
                if priorities.get(request_of(each), 0) >= urgency
            }
        if rid not in self.emptied.get(node, ()):
            return
        self.emptied[node].remove(rid)
        self.futile[node] += 1
        if self.futile[node] == _FUTILE_RETRACTIONS:
            self._report(
                Finding(
                    verdict="livelock",
                    summary=f"{self._deployment.name(node)} retracted {rid_label(rid)} and took it "
                    f"back before running anything, which makes {_FUTILE_RETRACTIONS} such "
                    "retractions with no request ending in between",
                    mechanism=f"{self._deployment.place(node).role} retracts requests for nothing",
                    requests=[rid],
                )
            )
