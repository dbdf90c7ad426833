"""Reads YAML or JSON into plain data, and remembers the line of every key.

It builds the data from PyYAML's events itself, in order to refuse duplicate keys, to bound
nesting and aliases before they cost anything, and to read `1e4` and `010` as people mean them.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_DOCUMENT_BYTES, MAX_NESTING, MAX_VALUES
from pdsim.core.problems import BadKey, KeyPath, dotted, shown
from pdsim.core.text import read_text

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}")
_NUMBER = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_MAX_LINES_KEPT = 100_000
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_SLIPS = {
    "\t": "indent with spaces, not tabs",
    "\u00a0": "replace the no-break spaces with plain ones",
    "```": "remove the Markdown fence",
    "// ": "a comment starts with #",
}


class Document:
    def __init__(self, name: str, data: dict[str, Any], lines: dict[KeyPath, int]) -> None:
        self.name, self.data = name, data
        self.lines = lines
        self.overridden: dict[KeyPath, str] = {}  # by the flag that did it

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the file and line, or the flag, to the errors raised inside."""
        try:
            yield
        except BadKey as error:
            raise InputError(f"{self._place_of(error.key)}: {error}") from None

    def flag_for(self, key: KeyPath) -> str | None:
        for flag_key, flag in reversed(self.overridden.items()):
            if key[: len(flag_key)] == flag_key or (
                key and key not in self.lines and flag_key[: len(key)] == key
            ):
                return flag
        return None

    def _place_of(self, key: KeyPath) -> str:
        if flag := self.flag_for(key):
            return f"{self.name} with {flag}"
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.name}:{self.lines[key]}" if key else self.name


def read_document(path: Path) -> Document:
    data, lines = parse(read_text(path), str(path))
    if data is None:
        raise InputError(f"{path}: the file sets no key; was it saved?")
    if not isinstance(data, dict):
        raise InputError(f"{path}: expected `key: value` lines, but it holds {shown(data)}")
    return Document(str(path), data, lines)


def parse(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    try:
        return _Builder(text, name).build()
    except (yaml.YAMLError, UnicodeError) as error:
        if text.count(",") + text.count("[") > MAX_VALUES:
            raise InputError(_syntax_problem(error, text, name)) from None
        try:  # YAML takes all of JSON but for tabs in some places and surrogate pairs
            rewritten = json.dumps(json.loads(text, object_pairs_hook=_unique), ensure_ascii=False)
            return _Builder(rewritten, name).build()[0], {}
        except (ValueError, RecursionError, yaml.YAMLError):
            raise InputError(_syntax_problem(error, text, name)) from None


def parse_all(text: str, name: str) -> list[tuple[Any, dict[KeyPath, int]]]:
    """The documents of another tool's file, where tags and repeated keys are not ours to refuse."""
    try:
        return list(_Builder(text, name, is_strict=False).documents())
    except (yaml.YAMLError, UnicodeError) as error:
        if text.lstrip().startswith("{"):
            return [parse(text, name)]
        raise InputError(_syntax_problem(error, text, name)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("duplicate key")
    return dict(pairs)


def _syntax_problem(error: Exception, text: str, name: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{name}: not YAML or JSON text: {getattr(error, 'reason', error)}"
    line = error.problem_mark.line
    if "nesting depth" in str(error.problem):  # the scanner looks ahead, and has its own limit
        return f"{name}:{line + 1}: {_TOO_DEEP}"
    nearby = "".join(text.split("\n", line + 1)[max(0, line - 2) : line + 1])
    fixes = (fix for slip, fix in _SLIPS.items() if slip in nearby)
    fix = next(fixes, "check indentation, colons and brackets")
    start = error.context_mark.line if error.context_mark else line
    opened = f" {error.context} from line {start + 1}" if start != line else ""
    return f"{name}:{line + 1}: not valid YAML: {error.problem}{opened}; {fix}"


def plain_scalar(text: str) -> Any:
    """What an unquoted word means. A whole number is an int however it is spelt."""
    if len(text) > 64:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _NUMBER.fullmatch(text):
        number = float(text.replace("_", ""))
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


class _Builder:
    def __init__(self, text: str, name: str, is_strict: bool = True) -> None:
        self._events = yaml.parse(text, _LOADER)
        self._name, self._is_strict = name, is_strict
        self._lines: dict[KeyPath, int] = {}
        self._anchors: dict[str, Any] = {}
        self._values = self._characters = 0

    def build(self) -> tuple[Any, dict[KeyPath, int]]:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, ())
                if data is not None and value is not None:
                    raise self._refusal(event, "a second document starts here; keep one to a file")
                data = data if value is None else value
        return data, self._lines

    def documents(self) -> Iterator[tuple[Any, dict[KeyPath, int]]]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._lines = {}
                yield self._value(event, ()), self._lines

    def _refusal(self, event: yaml.Event, problem: str) -> InputError:
        return InputError(f"{self._name}:{_line_of(event)}: {problem}")

    def _value(self, event: Any, key: KeyPath) -> Any:
        self._count(event, len(key))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refusal(event, f"no &{event.anchor} is complete before this alias")
            return self._copy(self._anchors[event.anchor], event, len(key))
        if self._is_strict and event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._refusal(event, f"the tag {shown(event.tag)} is not supported; remove it")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            for item in self._children():
                self._remember((*key, len(value)), item)
                value.append(self._value(item, (*key, len(value))))
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _remember(self, key: KeyPath, event: yaml.Event) -> None:
        """In a huge file, a late key is reported at the line of the block that holds it."""
        if len(self._lines) < _MAX_LINES_KEPT or len(key) == 1:
            self._lines[key] = _line_of(event)

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, key: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refusal(event, "a key must be a plain word")
            path = (*key, event.value)
            if self._is_strict and event.value in own:
                raise self._refusal(
                    event, f"{dotted(path)} is also set on line {lines[event.value]}; keep one"
                )
            lines[event.value] = _line_of(event)
            self._remember(path, event)
            own[event.value] = self._value(next(self._events), path)
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise InputError(f"{self._name}:{lines['<<']}: << takes a mapping")
            own = defaults | own
        return own

    def _copy(self, value: Any, alias: yaml.Event, depth: int) -> Any:
        """An alias gets its own copy, so that an override changes one place only."""
        self._count(alias, depth)
        self._characters += len(value) if isinstance(value, str) else 0
        if self._characters > MAX_DOCUMENT_BYTES:
            raise self._refusal(alias, "past the limit on a file's size, with aliases expanded")
        if isinstance(value, dict):
            return {name: self._copy(item, alias, depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, alias, depth + 1) for item in value]
        return value

    def _count(self, event: yaml.Event, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._refusal(
                event, f"past the limit of {MAX_VALUES:,} values, with aliases expanded"
            )
        if depth > MAX_NESTING:
            raise self._refusal(event, _TOO_DEEP)


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
