"""Where a run's requests come from: a script, a trace or a generator."""

from pdsim.scenario.request import Workload
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workloads.clients import Clients
from pdsim.scenario.workloads.generated import generate
from pdsim.scenario.workloads.prefixes import PrefixIndex
from pdsim.scenario.workloads.scripted import Script

__all__ = ["PrefixIndex", "open_workload", "workload_notes"]


def open_workload(scenario: Scenario) -> Workload:
    keys = scenario.workload
    if keys.script is not None:
        return Script(keys.script)
    if keys.trace is not None:
        from pdsim.scenario.workloads.replayed import replay

        return replay(keys.trace, keys, scenario.seed)
    return generate(keys, scenario.seed)


def workload_notes(workload: Workload) -> list[str]:
    """What the user should know of how it was read, such as rows that were left out."""
    return workload.notes if isinstance(workload, Clients) else []
