"""Whether the stages of a pipeline run the same requests. They share no collective to tell.

It compares how often each stage launched a request, once one of them is done with it, so it holds
however the stages' events interleave. It does not compare the order of batches or their chunks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container

from pdsim.core.events import Launched
from pdsim.core.findings import Finding
from pdsim.core.request import rid_label
from pdsim.scenario.deployment import Deployment


class PipelineStages:
    def __init__(self, deployment: Deployment, report: Callable[[Finding], None]) -> None:
        self._deployment = deployment
        self._report = report
        self._stages = deployment.layouts["prefill"].pp_size
        self._nodes = {
            place.node
            for place in deployment.places
            if place.role == "prefill" and place.attn_tp_rank == 0
        }
        self._launches: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by rid and node
        self._done: defaultdict[int, list[int]] = defaultdict(list)  # nodes, by rid

    def on_launched(self, node: int, event: Launched) -> None:
        if node in self._nodes:
            for rid in event.rids:
                self._launches[rid][node] += 1
                if rid in self._done:
                    self._compare(rid)

    def on_done(self, node: int, rid: int) -> None:
        if node in self._nodes:
            self._done[rid].append(node)
            self._compare(rid)
            if len(self._done[rid]) == self._stages:
                del self._done[rid], self._launches[rid]

    def forget(self, nodes: Container[int]) -> None:
        for by_rid in (self._launches, self._done):
            for rid in [rid for rid, seen in by_rid.items() if any(n in nodes for n in seen)]:
                del by_rid[rid]

    def _compare(self, rid: int) -> None:
        launches, name = self._launches[rid], self._deployment.name
        fewest = min(self._done[rid], key=launches.__getitem__)
        for node, count in launches.most_common(1):
            if count > launches[fewest]:
                self._report(
                    Finding(
                        verdict="divergence",
                        summary=f"{name(node)} ran {rid_label(rid)} in a batch that {name(fewest)} "
                        "will never run, having dropped the request",
                        mechanism="prefill: pipeline stages run different batches",
                        requests=[rid],
                    )
                )
