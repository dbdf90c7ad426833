"""Whether the judge was told all that it needs. Without that, finding nothing means nothing."""

from collections.abc import Callable, Iterable

from pdsim.core import events
from pdsim.core.findings import Finding
from pdsim.core.request import request_of
from pdsim.judge.ledger import Ledger

# No request can complete without each of these.
_ALWAYS = {
    events.Submitted: "arrivals",
    events.Moved: "moves between queues",
    events.Launched: "forward passes",
    events.Acquired: "allocations",
}


class Blindness:
    def __init__(self, report: Callable[[Finding], None]) -> None:
        self.writes_out = 0  # by the events
        self._report = report

    def check_first_completion(self, told: set[type[events.Event]]) -> None:
        for kind, what in _ALWAYS.items():
            if kind not in told:
                self.not_told_of(what)

    def check_end(self, ledger: Ledger, given_up: Iterable[int], any_abort_seen: bool) -> None:
        """For a run in which no rank died."""
        if self.writes_out < 0 or (self.writes_out and not ledger.resolved_ns):
            self.not_told_of("the start or the end of some writes")
        for rid, request in () if any_abort_seen else ledger.requests.items():
            whole = min(request.output_tokens, request.max_new_tokens)
            if request_of(rid) in given_up and 0 < ledger.records[rid].output_tokens < whole // 2:
                self.not_told_of("aborts that ranks carried out")

    def not_told_of(self, what: str) -> None:
        self._report(
            Finding(
                verdict="inconclusive",
                summary=f"no event told the judge of {what}, so it cannot vouch for this run",
                mechanism=f"the judge is not told of {what}",
            )
        )
