"""`$(( ))`. None is a number that is not known."""

import operator
from collections.abc import Callable

from tree_sitter import Node

from pdsim.importers.launch.shell.syntax import parse, source_of
from pdsim.importers.launch.shell.variables import Variables
from pdsim.importers.launch.unknown import is_known, unknown

_LIMIT = 2**63
_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    "%": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    "**": lambda a, b: int(a ** min(b, 64)),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "": lambda a, b: b,  # what `=` does
}


def calculate(expression: str, variables: Variables) -> int | None:
    """Of an expression whose `$` have been expanded."""
    if (number := whole_number(expression)) is not None or not is_known(expression):
        return number
    node = parse(f"(({expression}))").children[0]
    if node.has_error or node.type != "compound_statement" or not node.named_children:
        return None
    return [_value(part, variables) for part in node.named_children][-1]


def whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if len(text) < 20 and text.removeprefix("-").isdecimal() else None


def _value(node: Node, variables: Variables) -> int | None:
    parts, sign = node.named_children, source_of(node.child_by_field_name("operator"))
    match node.type:
        case "number":
            return whole_number(source_of(node))
        case "variable_name" | "word":
            return whole_number(variables.text(source_of(node)) or "0")
        case "subscript":
            index = calculate(source_of(parts[1]), variables)
            return whole_number(variables.array(source_of(parts[0])).get(str(index), ""))
        case "parenthesized_expression":
            return _value(parts[-1], variables)
        case "ternary_expression":
            condition = _value(parts[0], variables)
            return None if condition is None else _value(parts[1 if condition else 2], variables)
        case "variable_assignment" if len(parts) == 2:
            return _store(parts[0], _value(parts[1], variables), variables)
        case "postfix_expression" | "unary_expression" if sign in ("++", "--"):
            old = _value(parts[0], variables)
            new = _store(parts[0], _apply(sign[0], old, 1), variables)
            return old if node.type == "postfix_expression" else new
        case "unary_expression" if sign in ("-", "!"):
            value = _value(parts[0], variables)
            return None if value is None else -value if sign == "-" else int(not value)
        case "binary_expression" if len(parts) == 2:
            left = 0 if sign == "=" else _value(parts[0], variables)
            right = _value(parts[1], variables)
            if sign in _BINARY or not sign.endswith("="):
                return _apply(sign, left, right)
            return _store(parts[0], _apply(sign[:-1], left, right), variables)
    return None


def _apply(sign: str, left: int | None, right: int | None) -> int | None:
    if left is None or right is None or sign not in _BINARY:
        return None
    try:
        value = int(_BINARY[sign](left, right))
    except (ArithmeticError, ValueError):
        return None
    return value if abs(value) < _LIMIT else None


def _store(target: Node, value: int | None, variables: Variables) -> int | None:
    name = source_of(target).partition("[")[0]
    is_plain = value is not None and target.type != "subscript"
    variables.set(name, str(value) if is_plain else unknown(f"${name} (worked out as it runs)"))
    return value
