"""Finding the patches that a scenario names."""

import sys
import traceback
from difflib import get_close_matches
from functools import lru_cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from pdsim.core.errors import InputError
from pdsim.patches.combine import PatchedParts, combine
from pdsim.patches.patch import Patch
from pdsim.scenario.features import Feature, features_of
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Scenario
from pdsim.shortcuts.roomy_pools import grows_beside_a_cache

# Each module here is one patch, named as the module with dashes, in its attribute PATCH.
_BUNDLED = "pdsim.patches.bundled"
_RELEASES = {
    "sglang-0.5.3": "sglang_0_5_3",
    "sglang-0.5.23": "sglang_0_5_23",
    "sglang-base": "sglang.base",
}


def load_parts(scenario: Scenario, literal: bool = False, has_room: bool = False) -> PatchedParts:
    """`literal` leaves the shortcuts out.

    `has_room`: the deployment is from `with_room`, so the shortcuts for long runs hold.
    """
    patches: tuple[Any, ...] = tuple(load_patch(name) for name in scenario.patches)
    # Where each piece of a write costs time, it matters which pages a request gets.
    looks_ahead = not literal or bool(scenario.link.piece_us)
    features = features_of(scenario, load_model(scenario))
    overdraws = has_room and grows_beside_a_cache(scenario)
    return _combined(
        patches, scenario.scheduler, not literal, looks_ahead, features, overdraws, has_room
    )


def load_patch(name: str) -> type[Patch]:
    """A bundled name, or `file.py:Name`."""
    file, colon, class_name = name.rpartition(":")
    if not colon:
        return _bundled(name)
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"patches: cannot read {file}: {error.strerror}") from None
    module = run_source(str(Path(file).resolve()), source)
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Patch) and value is not Patch
    }
    if class_name not in found:
        has = f"it has {', '.join(found)}" if found else "derive a class from pdsim.patches.Patch"
        raise InputError(f"patches: {file} has no patch named {class_name!r}; {has}")
    return found[class_name]


@lru_cache(maxsize=1)
def bundled_names() -> tuple[str, ...]:
    modules = iter_modules(import_module(_BUNDLED).__path__)
    return tuple(module.name.replace("_", "-") for module in modules)


def _bundled(name: str) -> type[Patch]:
    if name not in bundled_names():
        close = get_close_matches(name, bundled_names(), n=1)
        fix = f"did you mean {close[0]}?" if close else "name your own as file.py:Name"
        raise InputError(f"patches: there is no bundled patch {name!r}; {fix}")
    patch: type[Patch] = import_module(f"{_BUNDLED}.{name.replace('-', '_')}").PATCH
    return patch


@lru_cache(maxsize=256)
def run_source(path: str, source: bytes) -> ModuleType:
    """Keyed by content, so that an edited file is loaded afresh and an unchanged one once."""
    module = ModuleType("pdsim_patch_" + sha256(path.encode() + source).hexdigest()[:12])
    module.__file__ = path
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename == path
        ]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None) or 1
        raise InputError(
            f"{path}:{line}: the patch failed to load: {type(error).__name__}: {error}"
        ) from None
    return module


@lru_cache(maxsize=256)
def _combined(
    patches: tuple[Any, ...],
    scheduler: str,
    skips_iterations: bool,
    looks_ahead: bool,
    features: frozenset[Feature],
    overdraws: bool,
    polls_news: bool,
) -> PatchedParts:
    base = _scheduler(scheduler)
    return combine(patches, base, skips_iterations, looks_ahead, features, overdraws, polls_news)


def _scheduler(name: str) -> type[Patch] | None:
    if name == "reference":
        return None
    if name not in _RELEASES:
        known = ", ".join(["reference", *_RELEASES])
        raise InputError(f"scheduler: there is no {name!r}; use one of {known}")
    release: type[Patch] = import_module(f"pdsim.patches.{_RELEASES[name]}").PATCH
    return release
