"""Whether control requests are answered, and whether the answers are true."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from pdsim.core.events import ControlAnswered, ControlSent
from pdsim.core.findings import Finding, Verdict
from pdsim.judge.progress import Progress
from pdsim.scenario.deployment import Deployment


@dataclass
class _Sent:
    at_ns: int
    action: str
    nodes: list[int]
    was_memory_held: bool  # as by a copy to the host, which may outlive its request


class Controls:
    def __init__(
        self, deployment: Deployment, progress: Progress, report: Callable[[Finding], None]
    ) -> None:
        self.unanswered: dict[int, _Sent] = {}
        self.was_unannounced = False  # an answer came to a request that no event told of
        self.resets: Counter[int] = Counter()  # these three are by node
        self._asked: Counter[int] = Counter()
        self._granted: Counter[int] = Counter()
        self._ids: set[int] = set()
        self._deployment = deployment
        self._progress = progress
        self._report = report

    def on_sent(
        self, at_ns: int, event: ControlSent, dead: Container[int], is_memory_held: bool
    ) -> None:
        nodes = [place.node for place in self._deployment.replica(event.role, event.replica)]
        self._ids.add(event.id)
        if event.action == "flush_cache":
            self._asked.update(nodes)
        if nodes[0] not in dead:
            self.unanswered[event.id] = _Sent(at_ns, event.action, nodes, is_memory_held)
            self._progress.last_ns = at_ns

    def on_lost(self) -> None:
        if self.unanswered:
            self.unanswered.popitem()

    def on_duplicated(self) -> None:
        for sent in list(self.unanswered.values())[-1:]:
            self._asked.update(sent.nodes)

    def on_answered(self, at_ns: int, node: int, event: ControlAnswered) -> None:
        self.was_unannounced |= event.id not in self._ids
        if not (sent := self.unanswered.pop(event.id, None)):
            return
        progress = self._progress
        if event.ok and sent.action == "flush_cache":
            self._granted.update(sent.nodes)
        elif (
            not (event.ok or progress.live or sent.was_memory_held)
            and progress.last_ns <= sent.at_ns
        ):
            self._wrong("stall", sent.nodes[0], f"refuses {sent.action} though it is idle")

    def forget(self, nodes: Container[int]) -> None:
        self.unanswered = {
            key: sent for key, sent in self.unanswered.items() if sent.nodes[0] not in nodes
        }
        self._granted = Counter({n: count for n, count in self._granted.items() if n not in nodes})

    def check_flushes(self) -> None:
        for node in self._granted - self.resets:
            self._wrong("corruption", node, "keeps its cache though a flush was granted")
        for node in self.resets - self._asked:
            self._wrong("corruption", node, "empties its pool though no flush was asked for")

    def _wrong(self, verdict: Verdict, node: int, what: str) -> None:
        place = self._deployment.place(node)
        self._report(
            Finding(
                verdict=verdict, summary=f"{place.name} {what}", mechanism=f"{place.role} {what}"
            )
        )
