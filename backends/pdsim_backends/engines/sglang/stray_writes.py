"""Whether each write of KV lands in pages that its request still holds.

A stray write gives wrong tokens only if the pages have just been filled for another request, which
takes luck to arrange. The write itself shows without it, unless it has reported a timeout.
"""

from collections import defaultdict, deque

from pdsim.core import events
from pdsim.core.findings import Finding
from pdsim.core.pages import Pages, describe
from pdsim.core.request import rid_label
from pdsim.judge.judge import Judge
from pdsim.scenario.deployment import Deployment


class StrayWrites:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._held: dict[tuple[int, int], set[int]] = defaultdict(set)  # by node and rid
        self._under_way: dict[tuple[int, int, int], deque[Pages]] = defaultdict(deque)
        self._first: Finding | None = None

    def observe(self, at_ns: int, node: int, event: events.Event) -> None:
        match event:
            case events.Acquired(pool="pages"):
                self._held[node, event.owner] |= _pages(event.runs)
            case events.Released(pool="pages"):
                self._held[node, event.owner] -= _pages(event.runs)
            case events.WriteStarted(part="kv"):
                self._under_way[node, event.to, event.rid].append(event.runs)
            case events.WriteEnded(part="kv"):
                runs = self._under_way[node, event.to, event.rid].popleft()
                if event.ok and not _pages(runs) <= self._held[event.to, event.rid]:
                    self._first = self._first or self._finding(at_ns, node, event, runs)

    def report_to(self, judge: Judge) -> None:
        """It comes before a leak or a stall, which such a run often has too."""
        if self._first and (not judge.finding or judge.finding.verdict in ("leak", "stall")):
            judge.finding = None
            judge.report(self._first)

    def _finding(self, at_ns: int, node: int, write: events.WriteEnded, runs: Pages) -> Finding:
        name = self._deployment.name
        return Finding(
            verdict="corruption",
            summary=f"at {at_ns / 1e6:.3f} ms {name(node)} wrote the KV of {rid_label(write.rid)} "
            f"into pages {describe(runs)} of {name(write.to)}, which had freed them",
            mechanism="a write lands in pages that decode has freed",
            requests=[write.rid],
        )


def _pages(runs: Pages) -> set[int]:
    return {page for first, count in runs for page in range(first, first + count)}
