"""Where a run's requests come from: a script, a trace or a generator."""

from pdsim.core.request import Workload
from pdsim.scenario.schema import Scenario
from pdsim.workloads.clients import Clients
from pdsim.workloads.generated import generate
from pdsim.workloads.prefixes import PrefixIndex
from pdsim.workloads.scripted import Script
from pdsim.workloads.tagging import tagged

__all__ = ["PrefixIndex", "open_workload", "workload_notes"]


def open_workload(scenario: Scenario) -> Workload:
    keys = scenario.workload
    if keys.script is not None:
        return Script(keys.script)
    if keys.trace is not None:
        from pdsim.workloads.replayed import replay

        clients = replay(keys.trace, keys, scenario.seed)
    else:
        clients = generate(keys, scenario.seed)
    if scenario.lora or scenario.priority:
        clients.conversations = tagged(clients.conversations, scenario)
    return clients


def workload_notes(workload: Workload) -> list[str]:
    """What the user should know of how it was read, such as rows that were left out."""
    return workload.notes if isinstance(workload, Clients) else []
