"""One run of one candidate, and what a search learns from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from pdsim.backends import Backend
from pdsim.events import Event
from pdsim.findings import Finding
from pdsim.judge.history import Stamped
from pdsim.points import MARKING_EVENTS, point_of
from pdsim.result import RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.request import request_of
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workloads import open_workload
from pdsim.sim.run import simulate

# The longest honest run of a plan takes a few thousand.
_STEPS_WITHOUT_PROGRESS = 100_000

Visit = tuple[int, int, int]  # time, node and request; the request is -1 if there is none


@dataclass
class Execution:
    deployment: Deployment
    finding: Finding | None
    events: list[Stamped]

    @property
    def scenario(self) -> Scenario:
        return self.deployment.scenario

    @cached_property
    def visits(self) -> dict[str, list[Visit]]:
        """Each point that was reached, in order of time."""
        visits: dict[str, list[Visit]] = {}
        for at_ns, node, event in self.events:
            if type(event) in MARKING_EVENTS and (reached := point_of(event)):
                known = visits.setdefault(reached[0], [])
                for rid in reached[1]:
                    known.append((at_ns, node, request_of(rid) if rid > 0 else rid))
        return visits


# The flag asks for the toy model's tokens too, which provenance makes all but redundant.
Executor = Callable[[Scenario, bool], Execution]


def execute(scenario: Scenario, with_tokens: bool = False) -> Execution:
    deployment = resolve(scenario)
    workload = open_workload(scenario)
    judge = simulate(deployment, workload, RunOptions(), with_tokens, _STEPS_WITHOUT_PROGRESS)
    return Execution(deployment, judge.finding, judge.history.recent)


def executor_for(backend: str, run: Backend, options: RunOptions) -> Executor:
    if backend == "sim" and options.transport is None:
        return execute

    def execute_there(scenario: Scenario, with_tokens: bool) -> Execution:
        deployment, events = resolve(scenario), list[Stamped]()

        def record(at_ns: int, node: int, event: Event) -> None:
            events.append((at_ns, node, event))

        recording = replace(options, observers=(record,))
        finding = run(deployment, open_workload(scenario), recording).result.finding
        return Execution(deployment, finding, events)

    return execute_there
