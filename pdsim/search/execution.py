"""One run of one candidate, and what a search learns from it."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from pdsim.backends import Backend
from pdsim.core.events import Event, Moved, Streamed
from pdsim.core.findings import Finding
from pdsim.core.points import MARKING_EVENTS, point_of
from pdsim.core.request import request_of
from pdsim.core.result import RunOptions
from pdsim.judge.history import Stamped
from pdsim.scenario.colocated import as_written
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.sim.run import collector_paused, simulate
from pdsim.workloads import open_workload

# The longest honest run of a plan takes a few thousand.
_STEPS_WITHOUT_PROGRESS = 100_000
_STEPS_AIMED_AT = 8  # of those that ran in one go
_STAY_NS = 2_000_000  # more than a few idle iterations, and less than any forward pass

Visit = tuple[int, int, int]  # time, node and request; the request is -1 if there is none


@dataclass
class Execution:
    deployment: Deployment
    finding: Finding | None
    events: list[Stamped]
    pieces_run: Set[str] = frozenset()  # of patches

    @property
    def scenario(self) -> Scenario:
        return as_written(self.deployment.scenario)

    @cached_property
    def visits(self) -> dict[str, list[Visit]]:
        """Each point that was reached, in order of time."""
        visits: dict[str, list[Visit]] = {}
        for at_ns, node, event in self.events:
            if type(event) in MARKING_EVENTS and (reached := point_of(event)):
                known = visits.setdefault(reached[0], [])
                times_ns = [at_ns]
                if type(event) is Streamed and event.cadence:
                    times_ns = list(
                        map(event.cadence.token_ns, range(min(event.steps, _STEPS_AIMED_AT)))
                    )
                known += [
                    (t, node, request_of(rid) if rid > 0 else rid)
                    for t in times_ns
                    for rid in reached[1]
                ]
        return visits

    @property
    def transfer_starts(self) -> list[Visit]:
        return self.visits.get("prefill.write", []) + self.visits.get("decode.read", [])

    @cached_property
    def stays(self) -> set[tuple[str, Visit]]:
        """The visits to a queue that the request did not just pass through."""
        stays: set[tuple[str, Visit]] = set()
        entered: dict[tuple[int, int], tuple[str, int]] = {}
        for at_ns, node, event in self.events:
            if type(event) is Moved:
                queue, since_ns = entered.get((node, event.rid), ("", at_ns))
                if at_ns - since_ns > _STAY_NS:
                    stays.add((queue, (since_ns, node, request_of(event.rid))))
                entered[node, event.rid] = event.queue, at_ns
        return stays


# The flag asks for the toy model's tokens too, which provenance makes all but redundant.
Executor = Callable[[Scenario, bool], Execution]


@collector_paused()  # so that the whole world is collected once, while still in the CPU's cache
def execute(scenario: Scenario, with_tokens: bool = False) -> Execution:
    deployment = resolve(scenario)
    workload = open_workload(scenario)
    judge = simulate(
        deployment, workload, RunOptions(), with_tokens, _STEPS_WITHOUT_PROGRESS, is_searching=True
    )
    return Execution(judge.deployment, judge.finding, judge.history.recent, judge.pieces_run)


def executor_for(backend: str, run: Backend, options: RunOptions) -> Executor:
    if backend == "sim" and options.transport is None:
        return execute

    def execute_there(scenario: Scenario, with_tokens: bool) -> Execution:
        deployment, events = resolve(scenario), list[Stamped]()

        def record(at_ns: int, node: int, event: Event) -> None:
            events.append((at_ns, node, event))

        recording = replace(options, observers=(record,))
        outcome = run(deployment, open_workload(scenario), recording)
        deployment = structs.replace(deployment, life_cycle=outcome.life_cycle)
        return Execution(deployment, outcome.result.finding, events, outcome.pieces_run)

    return execute_there
