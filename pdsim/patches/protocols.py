"""Builds a flag protocol's model, with the user's own protocol or patches."""

from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from pathlib import Path
from typing import Any

from pdsim.core.problems import BadKey
from pdsim.patches.load import run_source
from pdsim.protocols.catalog import bundled_protocol
from pdsim.protocols.model import Model, Protocol
from pdsim.scenario.protocol import CustomScenario, ProtocolScenario

_PIECES = "_pdsim_pieces_run"


def load_protocol(scenario: ProtocolScenario) -> type[Protocol[Any]]:
    """A patch is a subclass of the protocol. Several combine unless they replace one method."""
    if isinstance(scenario, CustomScenario):
        base = _load_class("protocol", scenario.protocol, Protocol)
    else:
        base = bundled_protocol(scenario)
    patches = [_load_class("patches", name, base) for name in dict.fromkeys(scenario.patches)]
    leaves = [p for p in patches if not any(o is not p and issubclass(o, p) for o in patches)]
    replaced_by: dict[str, type] = {}
    for patch in leaves:
        for name in dir(patch):
            owner = next((c for c in patch.__mro__ if name in vars(c)), base)
            if name.startswith("__") or owner in base.__mro__:
                continue
            other = replaced_by.setdefault(name, owner)
            if not issubclass(owner, other) and not issubclass(other, owner):
                raise BadKey(
                    ("patches",),
                    f"{other.__name__} and {owner.__name__} both replace `{name}`; "
                    "make one extend the other",
                )
    if not leaves:
        return base
    patched = type(base.__name__, tuple(leaves), {})
    _watch(patched, base, leaves)
    return patched


def load_model(scenario: ProtocolScenario) -> Model:
    return Model(load_protocol(scenario)(scenario))


def pieces_not_run(model: Model) -> tuple[list[str], bool]:
    """The replaced methods that have not been called, and whether that is all of some patch's."""
    patches: list[dict[str, bool]] = getattr(model.protocol, _PIECES, [])
    idle = {piece: None for patch in patches for piece, ran in patch.items() if not ran}
    unused = any(patch and not any(patch.values()) for patch in patches)
    return [f"{piece} never ran; choose keys that reach it" for piece in idle], unused


def _watch(patched: type, base: type, leaves: list[type]) -> None:
    """Records which of the methods that the patches replace are called."""
    patches: list[dict[str, bool]] = [{} for _ in leaves]
    setattr(patched, _PIECES, patches)

    def watched(method: Callable[..., Any], piece: str) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **named: Any) -> Any:
            for patch in patches:
                if piece in patch:
                    patch[piece] = True
            return method(*arguments, **named)

        return call

    for name in dir(base):
        owner = next(c for c in patched.__mro__ if name in vars(c))
        if owner not in base.__mro__ and isfunction(method := vars(owner)[name]):
            piece = f"{owner.__name__}.{name}"
            for leaf, patch in zip(leaves, patches, strict=True):
                if issubclass(leaf, owner):
                    patch[piece] = False
            setattr(patched, name, watched(method, piece))


def _load_class(key: str, reference: str, base: type[Protocol[Any]]) -> type[Protocol[Any]]:
    file, _, name = reference.rpartition(":")
    try:
        source = Path(file).read_bytes()
    except (OSError, ValueError):
        problem = f"{reference!r} names no readable file; write it as file.py:ClassName"
        raise BadKey((key,), problem) from None
    found = getattr(run_source(str(Path(file).resolve()), source), name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BadKey((key,), f"{file} has no subclass of {base.__name__} named {name!r}")
    return found
