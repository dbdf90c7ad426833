"""The life cycle that a scenario's way of moving KV gives it."""

from pdsim.core.life_cycle import LifeCycle
from pdsim.core.problems import BadKey
from pdsim.core.queues import COLOCATED, PULL, PUSH
from pdsim.scenario.schema import Scenario, Transfer

_PLAIN = Transfer()


def life_cycle_of(scenario: Scenario, notes: list[str]) -> LifeCycle:
    """It may add to `notes`."""
    transfer = scenario.transfer
    if not transfer.pulls:
        if transfer != _PLAIN:
            notes.append("transfer: lease_s and kv_load_failure_policy apply to mode: pull alone")
        return COLOCATED if scenario.colocated else PUSH
    if scenario.colocated:
        clash = "colocated: true, where no KV moves"
    elif scenario.scheduler != "reference":
        clash = f"scheduler: {scenario.scheduler}, which only pushes"
    else:
        return PULL
    raise BadKey(("transfer", "mode"), f"pull does not go with {clash}; drop one of them")
