"""Sets the flags that SGLang's result records of its server beside the scenario's."""

from typing import Any

from pdsim.core.keys import ROLES, Role
from pdsim.importers.benchmarks.served import Served
from pdsim.scenario.schema import Scenario

_FLAGS = ("tp_size", "pp_size", "dp_size", "enable_dp_attention")


def server_notes(run: Served, scenario: Scenario) -> list[str]:
    info, notes = run.server_info or {}, []
    servers: dict[Role, Any] = {role: info[role] for role in ROLES if role in info}
    is_colocated = info.get("disaggregation_mode") == "null"
    if (is_colocated or servers) and is_colocated != scenario.colocated:
        kinds = ("disaggregated", "colocated")
        notes.append(f"that server was {kinds[is_colocated]}, and the scenario is not")
    if is_colocated:
        servers = {"decode": [info]}
    for role, flags in servers.items():
        if isinstance(flags, list) and flags and isinstance(flags[0], dict):
            notes += [
                f"that server had {name} {theirs}, and the scenario has {role}.{name} {ours}"
                for name in _FLAGS
                if isinstance(theirs := flags[0].get(name), int)
                and theirs != (ours := getattr(scenario.side(role), name))
            ]
    return notes
