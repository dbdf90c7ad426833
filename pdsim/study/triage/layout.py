"""The user's layout as scenario keys: from logged arguments, or else from the ranks' names."""

from pdsim.core.keys import ROLES, Role
from pdsim.importers.logs.evidence import Evidence
from pdsim.importers.logs.headers import rank_parts

Layout = dict[str, int | bool]

_SIDE_KEYS = ("tp_size", "pp_size", "dp_size", "enable_dp_attention", "disable_overlap_schedule")


def layout_of(evidence: Evidence) -> tuple[Layout, set[Role]]:
    """Also the sides whose arguments were logged. For the others the sizes are lower bounds."""
    layout: Layout = {}
    logged: set[Role] = set()
    for role in ROLES:
        keys = _logged_keys(evidence, role)
        if keys:
            logged.add(role)
        layout |= {f"{role}.{key}": n for key, n in (keys or _seen_keys(evidence, role)).items()}
    return layout, logged


def _logged_keys(evidence: Evidence, role: Role) -> Layout:
    return {}


def _seen_keys(evidence: Evidence, role: Role) -> Layout:
    streams = [stream for stream in evidence.streams if stream.role == role]
    ranks = [rank_parts(rank) for stream in streams for rank in stream.ranks]
    sizes = {
        name: max(parts.get(name, 0) for parts in ranks) + 1
        for name in ("TP", "PP", "DP")
        if any(name in parts for parts in ranks)
    }
    is_sglang = any(stream.engine == "sglang" for stream in streams)
    if is_sglang:  # it leaves out a dimension of size one
        sizes = {name: max(2, size) for name, size in sizes.items()}
    keys: Layout = {f"{name.lower()}_size": size for name, size in sizes.items() if size > 1}
    if "tp_size" in keys:  # ranks that log nothing make up the rest
        keys["tp_size"] = 1 << (keys["tp_size"] - 1).bit_length()
    is_numbered_across = all(parts.get("TP", -1) >= parts.get("DP", -1) for parts in ranks)
    if is_sglang and "dp_size" in keys and "tp_size" in keys and is_numbered_across:
        keys["dp_size"] = min(keys["tp_size"], 1 << (keys["dp_size"] - 1).bit_length())
        keys["enable_dp_attention"] = True
    return keys
