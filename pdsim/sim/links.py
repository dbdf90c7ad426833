"""Each GPU has one link. A transfer gets an equal share of the busier of its two ends."""

from collections import defaultdict
from collections.abc import Callable
from math import ceil
from typing import Any

from msgspec import Struct

from pdsim.scenario.schema import Link
from pdsim.sim.card import Card
from pdsim.sim.kernel import LANDING, Kernel


class Flow(Struct, eq=False):
    source: int
    target: int
    left_ns: float  # at the full rate
    land: Callable[[Any], None]
    argument: Any
    share: int = 0
    since_ns: int = 0
    end_ns: int = -1


class Links:
    def __init__(self, kernel: Kernel, link: Link, on_busy: Callable[[int, int], None]) -> None:
        self.latency_ns = max(1, round(link.latency_us * 1000))
        self.shared_card: Card | None = None
        self._kernel = kernel
        self._link = link
        self._on_busy = on_busy
        self._flows: defaultdict[int, list[Flow]] = defaultdict(list)

    def carry(
        self,
        source: int,
        target: int,
        size_bytes: int,
        pieces: int,
        land: Callable[[Any], None],
        argument: Any,
    ) -> None:
        wire_ns = size_bytes / self._link.bandwidth_gb_per_s + pieces * self._link.piece_us * 1000
        wire_ns += self._link.write_us * 1000
        if self.shared_card:
            card_us = self._link.card_us + self._link.card_us_per_gb * size_bytes / 1e9
            wait_ns = round(self._link.card_wait_us * 1000)
            wire_ns += self.shared_card.interrupt(source, wait_ns, round(card_us * 1000))
        flow = Flow(source, target, wire_ns, land, argument)
        self._flows[source].append(flow)
        self._flows[target].append(flow)
        self._reshare(flow)

    def _reshare(self, changed: Flow) -> None:
        now_ns, flows = self._kernel.env._now, self._flows
        for flow in flows[changed.source] + flows[changed.target]:
            share = max(len(flows[flow.source]), len(flows[flow.target]))
            if share == flow.share:
                continue
            if flow.share:
                flow.left_ns -= (now_ns - flow.since_ns) / flow.share
            delay_ns = max(0, ceil(flow.left_ns * share))
            flow.share, flow.since_ns, flow.end_ns = share, now_ns, now_ns + delay_ns
            self._on_busy(now_ns, flow.end_ns + self.latency_ns)
            self._kernel.call(delay_ns, LANDING + flow.source, self._finish, flow)

    def _finish(self, flow: Flow) -> None:
        if flow.end_ns != self._kernel.env._now:
            return
        flow.end_ns = -1
        self._flows[flow.source].remove(flow)
        self._flows[flow.target].remove(flow)
        self._reshare(flow)
        self._kernel.call(self.latency_ns, LANDING + flow.source, flow.land, flow.argument)
