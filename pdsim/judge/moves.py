"""Whether requests go only where their engine's life cycle lets them."""

from collections.abc import Callable, Container

from pdsim.core.findings import Finding
from pdsim.core.request import rid_label
from pdsim.scenario.deployment import Deployment


class Moves:
    def __init__(self, deployment: Deployment, report: Callable[[Finding], None]) -> None:
        self.queue_of: dict[tuple[int, int], str] = {}  # by node and rid, until it is forgotten
        self._undeclared: dict[str, None] = {}
        self._deployment = deployment
        self._report = report

    def on_undeclared(self, node: int, rid: int, origin: str, queue: str) -> None:
        move = f"from {origin} to {queue}" if origin else f"straight into {queue}"
        if not self._deployment.life_cycle.lists_every_move:
            self._undeclared[move] = None
            return
        self._report(
            Finding(
                verdict="corruption",
                summary=f"{self._deployment.name(node)} moved {rid_label(rid)} {move}, "
                "which the engine's life cycle does not allow",
                mechanism=f"an illegal move {move}",
                requests=[rid],
            )
        )

    def notes(self) -> list[str]:
        if not self._undeclared:
            return []
        return [f"requests made moves that no life cycle declares: {'; '.join(self._undeclared)}"]

    def forget(self, nodes: Container[int]) -> None:
        self.queue_of = {key: queue for key, queue in self.queue_of.items() if key[0] not in nodes}
