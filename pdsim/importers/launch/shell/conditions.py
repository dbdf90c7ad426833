"""`test`, `[` and `[[`. None is a condition that the text does not decide."""

import operator
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from tree_sitter import Node

from pdsim.importers.launch.shell.arithmetic import calculate
from pdsim.importers.launch.shell.variables import Variables
from pdsim.importers.launch.unknown import input_name, is_known, is_wholly_unknown

Truth = bool | None

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON = ("1", "true", "yes", "on")
_PLACE = re.compile(r"RANK|ID$|INDEX|IDX|NODE|NUM|^\d+$", re.IGNORECASE)  # set by a launcher
# Only patterns that cannot take long: no repeated group, and few repeats.
_PLAIN_REGEX = re.compile(r"(?!.*(\)[*+{]|\[:|([*+{][^*+{]*){4})).{0,80}")


def operands_of(node: Node) -> Iterator[Node]:
    """In order. The grammar groups `[ -z a -a b = c ]` otherwise than Bash does."""
    for part in node.children:
        if part.type.endswith("_expression"):
            yield from operands_of(part)
        else:
            yield part


def decide(words: list[str], variables: Variables) -> Truth:
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and not depth and at:
                sides = decide(words[:at], variables), decide(words[at + 1 :], variables)
                return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case ["!", *rest] if rest:
            return negated(decide(rest, variables))
        case ["(", *inner, ")"]:
            return decide(inner, variables)
        case [text] | ["-n", text]:
            return negated(_is_empty(text, variables))
        case ["-z", text]:
            return _is_empty(text, variables)
        case [left, "=" | "==" | "!=" as sign, right]:
            is_equal = _equals(left, right, variables)
            return negated(is_equal) if sign == "!=" else is_equal
        case [left, sign, right] if sign in _NUMERIC:
            numbers = calculate(left or "0", variables), calculate(right or "0", variables)
            return None if None in numbers else bool(_NUMERIC[sign](*numbers))
        case [left, "=~", right] if is_known(left + right) and _PLAIN_REGEX.fullmatch(right):
            try:
                return bool(re.search(right, left[:200]))
            except re.error:
                return None
    return None


def matches(text: str, pattern: str, variables: Variables) -> Truth:
    variables.note_choice(text, pattern)
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_known(text + pattern) else None


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _equals(left: str, right: str, variables: Variables) -> Truth:
    if not right:
        return _is_empty(left, variables)
    name = input_name(left)
    if name and right.lower() in _ON and not _PLACE.search(name) and _is_empty(left, variables):
        return False  # a switch that nothing turns on
    return matches(left, right, variables)


def _is_empty(text: str, variables: Variables) -> Truth:
    if input_name(text) and variables.assumes_unset:
        return variables.is_empty(text)
    return None if is_wholly_unknown(text) else not text
