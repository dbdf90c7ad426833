"""Which side each server is on, where its own flags do not say."""

import re

from pdsim.core.keys import ROLES, Role
from pdsim.importers.launch.launch import Launch, role_named
from pdsim.importers.launch.unknown import described
from pdsim.importers.launch.vllm_flags import transfer_config


def sides_of(launches: list[Launch], warnings: list[str]) -> dict[Role, list[Launch]] | None:
    """None if no server is disaggregated."""
    servers = [launch for launch in launches if not launch.is_router]
    routers = [launch for launch in launches if launch.is_router]
    sides: dict[Role, list[Launch]] = {role: [] for role in ROLES}
    unplaced, plain = [], []
    for server in servers:
        if role := server.role or _by_port(server, routers):
            sides[role].append(server)
        elif not _may_be_disaggregated(server, servers):
            plain.append(server)
        elif role := next(filter(None, map(role_named, server.names)), None):
            sides[role].append(server)
            warnings.append(f"{server.where}: no flag gives its role; {role} is named beside it")
        else:
            unplaced.append(server)
    empty = [role for role in ROLES if not sides[role]]
    for number, server in enumerate(unplaced):
        # Dynamo marks its prefill workers alone, and scripts start prefill first.
        role = empty[number * len(empty) // len(unplaced)] if empty else "decode"
        sides[role].append(server)
        warnings.append(
            f"{server.where}: nothing gives its role, and it was taken for {role}; if that is "
            "wrong, pass the commands as --prefill and --decode"
        )
    if not any(sides.values()):
        return None
    for server in plain:
        mode = described(server.settings.get("--disaggregation-mode", "none"))
        warnings.append(f"{server.where}: left out, as it is neither prefill nor decode ({mode})")
    return sides


def addresses_of(router: Launch, role: Role) -> list[str]:
    """Its URLs, or its ports, for that side."""
    named = (text for name, text in router.settings.items() if role_named(name) == role)
    words = [word for text in named for word in re.split(r"[\s,]+", text)]
    return [word for word in words if ":" in word] or [word for word in words if word.isdecimal()]


def _by_port(server: Launch, routers: list[Launch]) -> Role | None:
    port = server.settings.get("--port")
    roles = {
        role
        for router in routers
        for role in ROLES
        if any(each.rstrip("/").rpartition(":")[2] == port for each in addresses_of(router, role))
    }
    return roles.pop() if len(roles) == 1 and server.engine == "vllm" else None


def _may_be_disaggregated(server: Launch, servers: list[Launch]) -> bool:
    mode = server.settings.get("--disaggregation-mode", "")
    if mode or server.engine == "sglang":
        return described(mode) != mode or "$" in mode
    if transfer_config(server.settings):
        return len(servers) > 1 or any(map(role_named, server.names))
    return any(other.role == "prefill" and other.engine == "vllm" for other in servers) or (
        bool(server.doubts) and any(map(role_named, server.names))
    )
