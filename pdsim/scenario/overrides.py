"""Applies `--set dotted.key=value` to a scenario's data."""

import re
from typing import Any

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_NESTING
from pdsim.core.problems import KeyPath, dotted, shorten, shown
from pdsim.scenario.document import Document, parse
from pdsim.scenario.schema import Scenario


def flag_of(override: str) -> str:
    return f"--set {shorten(override)}"


def apply_override(document: Document, override: str) -> None:
    flag = flag_of(override)
    name, equals, text = override.partition("=")
    steps = re.sub(r"\[(-?\d+)\]", r".\1", name.strip()).split(".")
    if not equals or not all(steps) or len(steps) > MAX_NESTING:
        raise InputError(f"{flag}: expected dotted.key=value, such as decode.tp_size=2")
    if steps[0] == "model" and steps[1:] and not isinstance(document.data.get("model"), dict):
        document.data["model"] = {"base": document.data.get("model", Scenario().model)}
    key: KeyPath = ()
    block: Any = document.data
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        slot = _slot(block, step, f"{flag}: {dotted(key)}")
        key = (*key, slot)
        if following is None:
            block[slot] = parse(text, flag)[0]
        elif block[slot] is None:
            block[slot] = [] if _is_index(following) else {}
        block = block[slot]
    document.overridden[key] = flag


def _is_index(step: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", step))


def _slot(block: Any, step: str, subject: str) -> str | int:
    """The key or index in the block, made if it is new. One past a list's end adds an item."""
    if isinstance(block, dict):
        block.setdefault(step, None)
        return step
    if not isinstance(block, list):
        raise InputError(f"{subject} is {shown(block)}, which has no keys; set it as a whole")
    if not _is_index(step) or not -len(block) <= int(step) <= len(block):
        raise InputError(
            f"{subject} is a list of {len(block)}; give an index from 0, or {len(block)} to add one"
        )
    if int(step) == len(block):
        block.append(None)
    return int(step) % len(block)
