"""Ways to stand before, after or in place of something of an engine's, without editing it."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls `hook(original, *args, **kwargs)` in place of `owner.name`."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    around(owner, name, partial(_call_before, hook))


def after(owner: Any, name: str, hook: Callable[[], None]) -> None:
    around(owner, name, partial(_call_after, hook))


def _call_before(hook: Callable[..., None], original: Any, *args: Any, **kwargs: Any) -> Any:
    hook(*args, **kwargs)
    return original(*args, **kwargs)


def _call_after(hook: Callable[[], None], original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    hook()
    return result


def rebind(package: str, name: str, old: object, new: object) -> None:
    """In each loaded module of `package` that has imported `old` as `name`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(package) and vars(module).get(name) is old:
            setattr(module, name, new)


def variant(module: ModuleType, **replacements: object) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), **replacements)
    return copy
