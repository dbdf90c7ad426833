"""Reads and changes a scenario by dotted key, without going through YAML."""

from typing import Any

import msgspec
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey
from pdsim.scenario.colocated import is_of_a_prefill_side
from pdsim.scenario.load import load_scenario
from pdsim.scenario.schema import Scenario


def get_key(scenario: Scenario, key: str) -> Any:
    value: Any = scenario
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def with_keys(scenario: Scenario, values: dict[str, Any]) -> Scenario:
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if scenario.colocated and is_of_a_prefill_side(key):
            continue
        name, _, inner = key.partition(".")
        block = changes.get(name, getattr(scenario, name))
        changes[name] = _with_key(block, inner, value) if inner else value
    return replace(scenario, **changes)


def _with_key(block: Any, key: str, value: Any) -> Any:
    """In a free mapping, such as `engine_args`, None takes the key out."""
    name, _, inner = key.partition(".")
    if isinstance(block, msgspec.Struct):
        value = _with_key(getattr(block, name), inner, value) if inner else value
        return replace(block, **{name: value})
    entries = dict(block or {})
    entries[name] = _with_key(entries.get(name), inner, value) if inner else value
    return {name: each for name, each in entries.items() if each is not None} or None


def checked_ranges(scenario: Scenario) -> dict[str, list[Any]]:
    """The `fuzz.ranges`, each value converted as if the scenario itself had it."""
    ranges: dict[str, list[Any]] = {}
    for key, values in (scenario.fuzz.ranges or {}).items():
        where = ("fuzz", "ranges", key)
        is_deep = key.count(".") > 1 and ".engine_args." not in key
        if is_deep or key.startswith(("workload", "faults", "fuzz", "model.")):
            raise BadKey(where, "cannot be given a range; name a key such as decode.tp_size")
        for value in values:
            override = f"{key}={msgspec.json.encode(value).decode()}"
            try:
                changed = load_scenario(scenario, [override], validate=False)
            except InputError as error:
                raise BadKey(where, str(error).removeprefix("--set ")) from None
            if not isinstance(changed, Scenario):
                raise BadKey(where, "must leave this a serving scenario")
            ranges.setdefault(key, []).append(get_key(changed, key))
    return ranges
