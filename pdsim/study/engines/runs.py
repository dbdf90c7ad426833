"""One run of a scenario that was made in memory."""

from pdsim.backends import find_backend
from pdsim.core.result import Run, RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.workloads import open_workload


def run_on(backend: str, scenario: Scenario, options: RunOptions | None = None) -> Run:
    run = find_backend(backend)
    return run(resolve(scenario), open_workload(scenario), options or RunOptions())
