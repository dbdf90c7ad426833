"""Who holds which pages, slots and locks, from the allocators' own records.

It counts each owner's holdings and knows which indices are in use, but not whose each one is: an
owner that frees another's pages is caught only when the counts or the other's release disagree.
"""

from collections.abc import Callable, Container

from pdsim.core.events import CACHE, AbortSeen, Acquired, Cached, PoolReset, Released
from pdsim.core.findings import Finding
from pdsim.core.pages import describe, page_count
from pdsim.core.request import rid_label
from pdsim.scenario.deployment import Deployment


class Ownership:
    def __init__(
        self,
        deployment: Deployment,
        report: Callable[[Finding], None],
        on_first_held: Callable[[int, str, int], None],
        on_all_freed: Callable[[int, int, str, int], None],
    ) -> None:
        self._on_first_held = on_first_held  # node, pool and rid
        self._on_all_freed = on_all_freed  # the same, after the time
        self.holdings: dict[tuple[int, str, int], int] = {}  # by node, pool and rid
        self.aborted: set[tuple[int, int]] = set()  # node and rid
        self._deployment = deployment
        self._report = report
        self._in_use: dict[tuple[int, str], bytearray] = {}

    def on_acquired(self, at_ns: int, node: int, event: Acquired) -> None:
        pool, amount = event.pool, 1
        if event.runs:
            amount, in_use = 0, self._in_use.get((node, pool))
            if in_use is None:
                in_use = self._in_use[node, pool] = bytearray()
            for first, count in event.runs:
                if in_use.find(1, first, first + count) >= 0:
                    self._misuse(node, event, "was given", "that are still in use")
                if first > len(in_use):
                    in_use += bytes(first - len(in_use))
                in_use[first : first + count] = b"\1" * count
                amount += count
        if event.owner != CACHE:
            key = node, pool, event.owner
            held = self.holdings.get(key, 0)
            self.holdings[key] = held + amount
            if not held:
                self._on_first_held(node, pool, event.owner)
            if self.aborted and not held and pool == "pages":
                self._check_not_aborted(node, event.owner)

    def on_released(self, at_ns: int, node: int, event: Released) -> None:
        amount = 1
        if event.runs:
            amount, in_use = 0, self._in_use.get((node, event.pool)) or bytearray()
            for first, count in event.runs:
                if first + count > len(in_use) or in_use.find(0, first, first + count) >= 0:
                    self._misuse(node, event, "freed", "that were already free")
                    return
                in_use[first : first + count] = bytes(count)
                amount += count
        if event.owner != CACHE:
            left = self._take(node, event.pool, event.owner, amount)
            if left < 0:
                self._misuse(node, event, "freed", "that it does not hold")
            elif not left:
                self._on_all_freed(at_ns, node, event.pool, event.owner)

    def on_cached(self, at_ns: int, node: int, event: Cached) -> None:
        if self._take(node, "pages", event.rid, page_count(event.runs)) < 0:
            given = Released("pages", event.rid, event.runs)
            self._misuse(node, given, "gave the cache", "that it does not hold")

    def on_pool_reset(self, at_ns: int, node: int, event: PoolReset) -> None:
        self._in_use.pop((node, event.pool), None)
        self.holdings = {
            key: n for key, n in self.holdings.items() if key[:2] != (node, event.pool)
        }

    def on_abort_seen(self, at_ns: int, node: int, event: AbortSeen) -> None:
        self.aborted.add((node, event.rid))

    def forget(self, nodes: Container[int]) -> None:
        self.holdings = {key: n for key, n in self.holdings.items() if key[0] not in nodes}
        self._in_use = {key: used for key, used in self._in_use.items() if key[0] not in nodes}

    def leak(self, live: Container[tuple[int, int]]) -> Finding | None:
        """What is held for requests that their rank no longer knows."""
        leaked = [(key, n) for key, n in self.holdings.items() if (key[0], key[2]) not in live]
        if not leaked:
            return None
        # Memory first, so that a leak of entries in a table cannot hide one of pages.
        leaked.sort(key=lambda each: each[0][:2] not in self._in_use)
        lines = [
            f"{self._deployment.name(node)} still holds {amount} of its {pool} for {rid_label(rid)}"
            for (node, pool, rid), amount in leaked[:10]
        ]
        node, pool, rid = leaked[0][0]
        return Finding(
            verdict="leak",
            summary=f"{lines[0]}, which it has forgotten",
            mechanism=f"{self._role(node)} leaks {pool}",
            requests=[rid],
            details=lines[1:],
        )

    def _take(self, node: int, pool: str, owner: int, amount: int) -> int:
        left = self.holdings.pop((node, pool, owner), 0) - amount
        if left > 0:
            self.holdings[node, pool, owner] = left
        return left

    def _check_not_aborted(self, node: int, rid: int) -> None:
        if (node, rid) in self.aborted:
            self._report(
                Finding(
                    verdict="leak",
                    summary=f"{self._deployment.name(node)} kept {rid_label(rid)} after its abort "
                    "had arrived, and went on to give it pages",
                    mechanism=f"{self._role(node)} loses an abort",
                    requests=[rid],
                )
            )

    def _misuse(self, node: int, event: Acquired | Released, verb: str, problem: str) -> None:
        owner = "the prefix cache" if event.owner == CACHE else rid_label(event.owner)
        what = f"{event.pool} {describe(event.runs)}".strip()
        self._report(
            Finding(
                verdict="corruption",
                summary=f"on {self._deployment.name(node)}, {owner} {verb} {what} {problem}",
                mechanism=f"{self._role(node)} {verb} {event.pool} {problem}",
                requests=[] if event.owner == CACHE else [event.owner],
            )
        )

    def _role(self, node: int) -> str:
        return self._deployment.place(node).role if node else "router"
