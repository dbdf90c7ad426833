"""The user's layout as scenario keys: from logged arguments, or else from the ranks' names."""

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.importers.launch.conversion import convert_launches
from pdsim.importers.launch.logged import logged_launch
from pdsim.importers.logs.evidence import Evidence, Stream
from pdsim.importers.logs.headers import rank_parts

Layout = dict[str, int | bool]

_SIDE_KEYS = ("tp_size", "pp_size", "dp_size", "enable_dp_attention", "disable_overlap_schedule")


def layout_of(evidence: Evidence) -> tuple[Layout, set[Role]]:
    """Also the sides whose arguments were logged. For the others the sizes are lower bounds."""
    layout: Layout = {}
    logged: set[Role] = set()
    has_sides = any(stream.role or stream.roles for stream in evidence.streams)
    for role in ROLES:
        # A server that shows no side stands for decode, as a colocated one does in a scenario.
        sides = (role,) if has_sides else (None,) if role == "decode" else ()
        streams = [stream for stream in evidence.streams if stream.role in sides]
        keys = _logged_keys(evidence, streams, role)
        if keys is None:
            keys = _seen_keys(streams)
        else:
            logged.add(role)
        layout |= {f"{role}.{key}": value for key, value in keys.items()}
    return layout, logged


def _logged_keys(evidence: Evidence, own: list[Stream], role: Role) -> Layout | None:
    """Of the server that started last."""
    for stream in reversed(evidence.streams):
        for launch in filter(None, map(logged_launch, reversed(stream.arguments))):
            if launch.role == role or (launch.role is None and stream in own):
                launch.role = role
                for doubt in launch.doubts:
                    evidence.note(f"{stream.file}: {doubt}")
                try:
                    keys = convert_launches([launch]).keys
                except InputError as error:
                    evidence.note(f"{stream.file}: its server's arguments were not used: {error}")
                    continue
                found = {key: keys.get(f"{role}.{key}") for key in _SIDE_KEYS}
                seen = _seen_keys(own) if launch.doubts else {}
                return seen | {k: v for k, v in found.items() if isinstance(v, int) and v > 0}
    return None


def _seen_keys(streams: list[Stream]) -> Layout:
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
