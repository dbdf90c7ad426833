"""Checks plain data against a schema, and words msgspec's complaints for whoever typed it."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from pdsim.core.problems import BadKey, KeyPath, closest, shown, suggestion

T = TypeVar("T")

_LARGE = 10**6  # a limit above this is told only to whoever has come near it
_COMPLAINT = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>[^`]*)`)?", re.DOTALL)
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


def convert(data: Any, schema: type[T], within: KeyPath = ()) -> T:
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        key, problem = _explain(error, data, inspect.type_info(schema))
        raise BadKey(within + key, problem) from None


def _explain(error: Exception, data: Any, root: inspect.Type) -> tuple[KeyPath, str]:
    complaint = _COMPLAINT.fullmatch(str(error))
    assert complaint
    key = tuple(name or int(index) for name, index in _STEP.findall(complaint["path"] or ""))
    problem, value, expected = complaint["problem"], data, root
    for step in key:
        expected, value = _child(expected, value, step), value[step]
    if error.__cause__:  # a schema's own check, already in plain words
        return key, problem
    if field := _FIELD.fullmatch(problem):
        name = field[2]
        if field[1] == "missing required":
            return (
                key,
                f"needs the key {name}, which takes {_wanted(_child(expected, value, name))}",
            )
        return (
            *key,
            name,
        ), f"unknown key; {_fix_for_key(name, _struct_for(expected, value), root)}"
    if key == ("version",) and type(value) is int and value > 1:
        return key, f"format version {value} is newer than this pdsim reads; upgrade pdsim"
    choices = [choice for choice in _choices(expected) if isinstance(choice, str)]
    if isinstance(value, str) and (match := closest(value, choices)):
        return key, f"{shown(value)} is not known; did you mean {match}?"
    if value == [] and "length >=" in problem:
        return key, "the list is empty, and needs an item"
    is_large = isinstance(value, int | float) and value > _LARGE
    return (
        key,
        f"expected {_wanted(expected, is_large)}, not {shown(value)}{_hint(value, expected)}",
    )


def _options(expected: inspect.Type) -> list[inspect.Type]:
    if isinstance(expected, inspect.Metadata):
        return _options(expected.type)
    if isinstance(expected, inspect.UnionType):
        return [option for member in expected.types for option in _options(member)]
    return [expected]


def _structs(expected: inspect.Type) -> list[inspect.StructType]:
    return [option for option in _options(expected) if isinstance(option, inspect.StructType)]


def _struct_for(expected: inspect.Type, value: dict[str, Any]) -> inspect.StructType:
    structs = _structs(expected)
    tagged = (s for s in structs if s.tag_field and value.get(s.tag_field) == s.tag)
    return next(tagged, structs[0])


def _child(expected: inspect.Type, value: Any, step: str | int) -> inspect.Type:
    if isinstance(step, int):
        for option in _options(expected):
            if isinstance(option, inspect.CollectionType):
                return option.item_type
            if isinstance(option, inspect.TupleType):
                return option.item_types[step]
    elif structs := _structs(expected):
        if step == structs[0].tag_field:
            return inspect.LiteralType(tuple(str(struct.tag) for struct in structs))
        for field in _struct_for(expected, value).fields:
            if field.encode_name == step:
                return field.type
    return inspect.AnyType()


def _fix_for_key(name: str, struct: inspect.StructType, root: inspect.Type) -> str:
    own = [field.encode_name for field in struct.fields]
    if ":" in name:
        return "put a space after the colon"
    wanted = name.replace("-", "_").lower()
    homes = [".".join(path) for path in _paths(root) if wanted in (path[-1], ".".join(path))]
    if "." in name and homes:
        return (
            "in a file, nest it: " + ": {".join(name.split(".")) + ": ..." + "}" * name.count(".")
        )
    if homes and wanted not in own:
        return f"it belongs at {' or '.join(homes[:3])}"
    return suggestion(name, own)


def _paths(expected: inspect.Type, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    structs = _structs(expected)
    if len(structs) == 1 and len(above) < 3:
        for field in structs[0].fields:
            yield (*above, field.encode_name)
            yield from _paths(field.type, (*above, field.encode_name))


def _choices(expected: inspect.Type) -> list[Any]:
    literals = [option for option in _options(expected) if isinstance(option, inspect.LiteralType)]
    return [value for literal in literals for value in literal.values]


def _wanted(expected: inspect.Type, with_limit: bool = False) -> str:
    return " or ".join(
        dict.fromkeys(_describe(option, with_limit) for option in _options(expected))
    )


def _describe(option: inspect.Type, with_limit: bool) -> str:
    match option:
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(option, inspect.IntType) else "a number"
            most = option.le if with_limit or (option.le or 0) <= _LARGE else None
            bounds = (("above", option.gt), ("from", option.ge), ("up to", most))
            return " ".join(
                [noun, *(f"{word} {_figure(n)}" for word, n in bounds if n is not None)]
            )
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, option.values))
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text"
        case inspect.NoneType():
            return "null"
        case inspect.TupleType():
            return f"a list of {len(option.item_types)}"
        case inspect.CollectionType():
            return f"a list of at least {option.min_length}" if option.min_length else "a list"
        case inspect.StructType(tag_field=str()):
            return f"a mapping with a `{option.tag_field}` key"
    return "a mapping of keys"


def _figure(bound: float) -> str:
    return f"{int(bound):,}" if bound == int(bound) and bound < 1e9 else f"{bound:.2g}"


def _hint(value: Any, expected: inspect.Type) -> str:
    kinds = {type(option) for option in _options(expected)}
    takes_number = kinds & {inspect.IntType, inspect.FloatType} or 1 in _choices(expected)
    if isinstance(value, str) and takes_number:
        return "; write it without quotes, units or commas"
    if isinstance(value, int | float) and inspect.StrType in kinds:
        return "; put it in quotes"
    if value is None:
        return "; give it a value or remove the key"
    if isinstance(value, str | dict) and inspect.VarTupleType in kinds:
        return "; put it in [brackets]"
    return ""
