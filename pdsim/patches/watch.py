"""Sees a patch's pieces being called, so that shortcuts are dropped only where one runs."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from pdsim.engine.parts import Part
from pdsim.patches.bytecode import attributes_set, methods_of, names_used
from pdsim.patches.checks import attributes_of

_UNWATCHED = ("__init__", "setup")


def watch(mixin: type[Part]) -> None:
    for name, method in methods_of(mixin).items():
        if name not in _UNWATCHED and not name.startswith("_") and vars(mixin)[name] is method:
            setattr(mixin, name, _watched(method, label_of(mixin, name)))


def acts_unseen(mixins: Sequence[type[Part]]) -> bool:
    """Whether they may act from a task, a property, or a function that `setup` puts in place."""
    if not names_used(mixins).isdisjoint(("spawn", "setattr")):
        return True
    for mixin in mixins:
        engine_names, methods = attributes_of(mixin), methods_of(mixin)
        if any(hasattr(vars(mixin)[name], "__get__") for name in vars(mixin).keys() - methods):
            return True
        for function in filter(None, map(methods.get, _UNWATCHED)):
            own_state = attributes_set(function) - engine_names
            if attributes_set(function, on_self=False) - own_state:
                return True
    return False


def label_of(mixin: type[Part], name: str) -> str:
    return f"{mixin.__qualname__}.{name}"


def _watched(piece: Callable[..., Any], label: str) -> Callable[..., Any]:
    # Not a coroutine even if the piece is one, so that it adds nothing to a task's stack.
    @wraps(piece)
    def watched(self: Part, *args: Any, **keywords: Any) -> Any:
        self.piece_calls.add(label)
        return piece(self, *args, **keywords)

    return watched
