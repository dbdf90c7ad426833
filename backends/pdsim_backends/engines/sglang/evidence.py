"""What an operator would have of a run: SGLang's logs, its threads' stacks and its metrics."""

from collections import deque
from pathlib import Path

from pdsim.core.keys import ns_from_s
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import LAST
from pdsim_backends.engines.sglang.wire import Inspection
from pdsim_backends.engines.sglang.world import SglangWorld

_SCRAPE_INTERVAL_NS = ns_from_s(30)


class Evidence:
    def __init__(self, deployment: Deployment, folder: Path) -> None:
        self._deployment, self._folder = deployment, folder
        self._scrapes: deque[tuple[int, dict[int, Inspection]]] = deque(maxlen=3)
        for place in deployment.places:
            self.log(place).write_text("")

    def log(self, place: Place) -> Path:
        return self._folder / f"{place.role}{place.replica}.log"

    def follow(self, world: SglangWorld) -> None:
        world.kernel.call(_SCRAPE_INTERVAL_NS, LAST, self._scrape, world)

    def write(self, world: SglangWorld) -> None:
        """After the judge has concluded."""
        self._scrapes.append((world.kernel.now_ns, world.inspect()))
        if world.judge.finding and world.judge.finding.verdict == "divergence":
            # The judge stops at once, whereas an operator looks again to see that nothing moves.
            world.kernel.env.run(world.kernel.now_ns + _SCRAPE_INTERVAL_NS + 1)
        files: dict[str, str] = {}
        for at_ns, inspections in self._scrapes:
            for node, inspection in inspections.items():
                place = self._deployment.place(node)
                if place.is_leader and inspection.metrics:
                    group = f"-dp{place.dp_rank}" * (place.layout.dp_size > 1)
                    name = f"{place.role}{place.replica}{group}-{at_ns // 10**9}"
                    files[f"metrics-{name}.txt"] = inspection.metrics
                    if inspection.loads:
                        files[f"loads-{name}.json"] = inspection.loads
        for _, inspections in list(self._scrapes)[-2:]:
            for node, inspection in inspections.items():
                place = self._deployment.place(node)
                name = f"stacks-{place.role}{place.replica}.txt"
                files[name] = files.get(name, "") + _as_py_spy(place, inspection)
        for name, text in files.items():
            (self._folder / name).write_text(text)

    def _scrape(self, world: SglangWorld) -> None:
        self._scrapes.append((world.kernel.now_ns, world.inspect()))
        self.follow(world)


def _as_py_spy(place: Place, inspection: Inspection) -> str:
    layout = place.layout
    title = (
        f"_DP{place.dp_rank}" * (layout.dp_size > 1)
        + f"_PP{place.pp_rank}" * (layout.pp_size > 1)
        + f"_TP{place.tp_rank}" * (layout.tp_size > 1)
    )
    lines = [f"Process {place.node}: sglang::scheduler{title}", ""]
    for number, (name, frames) in enumerate(inspection.stacks, 1):
        if frames:
            lines.append(f'Thread {number} (idle): "{name}"')
            lines += [f"    {function} ({file}:{line})" for file, line, function in frames[::-1]]
    return "\n".join([*lines, "", ""])
