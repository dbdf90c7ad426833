"""Reads the PTX text that nvcc writes: kernels, their variables, and each statement's source."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pdsim.core.errors import InputError

_COMMENT = re.compile(r'"[^"\n]*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+(?P<name>[\w$]+)\s*\((?P<parameters>[^)]*)\)[^{;]*\{")
_GLOBAL = re.compile(
    r"^(?:\.visible )?\.global [^=;]*?([\w$]+)(?:\[(\d+)\])?(?: = ([^;]*))?;", re.M
)
_SHARED = re.compile(r"^(?:\.visible |\.weak )?(\.shared [^;]*);", re.MULTILINE)
_VARIABLE = re.compile(
    r"\.(?P<space>\w+)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[bsuf](?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+(?:\d+\s+)?)*)?(?P<name>[\w$]+)(?:\[(?P<count>\d+)\])?"
)
_ITEM = re.compile(
    r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|\.loc\s(?P<loc>[^\n]*)|(?P<other>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(?P<guard>!?[%\w$]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_REGISTERS = re.compile(
    r"\.reg\s*\.(?:pred|[a-z]+(?P<bits>\d+)(?P<pair>x2)?)\s+(?P<names>.*)", re.S
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{posixpath.basename(self.file)}:{self.number}"


Frames = tuple[Line, ...]  # a line and the calls that it was inlined into, outermost first
Scope = tuple[int, ...]  # the braces that are open; inline assembly declares names inside its own


class Variable(NamedTuple):
    space: str
    name: str
    size_bytes: int
    alignment: int


class Statement(NamedTuple):
    guard: str | None  # a predicate, after `!` if negated
    opcode: str
    operands: tuple[str, ...]
    scope: Scope
    frames: Frames  # only those in files with a relative path, which are the user's own
    span: tuple[int, int]  # in the module's text

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}".strip()


@dataclass(eq=False)
class Entry:
    name: str
    parameters: list[Variable]
    parameters_end: int  # in the module's text, as is `body_start`
    body_start: int
    variables: list[Variable]
    statements: list[Statement] = field(default_factory=list)
    labels: dict[tuple[Scope, str], int] = field(default_factory=dict)
    register_bits: dict[tuple[Scope, str], int] = field(default_factory=dict)

    def target(self, statement: Statement) -> int | None:
        """The index of the statement that a branch leads to."""
        key = declared(self.labels, statement.scope, statement.operands[0])
        return None if key is None else self.labels[key]


@dataclass
class Module:
    text: str
    entries: dict[str, Entry]
    data: dict[str, bytes]  # global arrays, as initialised
    aliases: dict[str, str]  # global pointers, and the names that they hold


def declared(
    names: dict[tuple[Scope, str], int], scope: Scope, name: str
) -> tuple[Scope, str] | None:
    keys = ((scope[:depth], name) for depth in range(len(scope), -1, -1))
    return next((key for key in keys if key in names), None)


def parse(text: str) -> Module:
    code = _COMMENT.sub(lambda found: " " * len(found[0]) if found[1] else found[0], text)
    files = {int(index): posixpath.normpath(path) for index, path in _FILE.findall(code)}
    module = Module(text, {}, {}, {})
    for name, size, value in _GLOBAL.findall(code):
        if not size:
            module.aliases[name] = value
        elif re.fullmatch(r"[{}\d, ]*", value) and name.startswith("pdsim_"):
            module.data[name] = bytes(map(int, re.findall(r"\d+", value))).ljust(int(size), b"\0")
    shared = list(map(_variable, _SHARED.findall(code)))
    for found in _ENTRY.finditer(code):
        parameters = [_variable(each) for each in found["parameters"].split(",") if each.strip()]
        entry = Entry(found["name"], parameters, found.end("parameters"), found.end(), [*shared])
        _read_body(entry, code, files)
        module.entries[entry.name] = entry
    return module


def _read_body(entry: Entry, code: str, files: dict[int, str]) -> None:
    chains: dict[tuple[int, ...], Frames] = {}  # the latest frames at each file, line and column
    frames: Frames = ()
    for scope, item in _items(code, entry.body_start):
        if item["label"]:
            entry.labels[scope, item["label"]] = len(entry.statements)
        elif item["loc"]:
            here, _, caller = item["loc"].partition("inlined_at")
            file, line, column = map(int, re.findall(r"\d+", here)[:3])
            outer = chains.get(tuple(map(int, caller.split())), ())
            is_own = line and not posixpath.isabs(files[file])
            chains[file, line, column] = (*outer, Line(files[file], line)) if is_own else outer
            frames = chains[file, line, column] or frames
        elif registers := _REGISTERS.fullmatch(item["other"]):
            bits = int(registers["bits"] or 1) * (2 if registers["pair"] else 1)
            for name, many in re.findall(r"([%\w$]+)(?:<(\d+)>)?", registers["names"]):
                for index in range(int(many)) if many else [""]:
                    entry.register_bits[scope, f"{name}{index}"] = bits
        elif item["other"].startswith((".local", ".shared")):
            entry.variables.append(_variable(item["other"]))
        elif item["other"] and not item["other"].startswith((".pragma", ".param")):
            parts = _INSTRUCTION.fullmatch(item["other"])
            if parts is None:
                raise InputError(f"kernels: cannot read the PTX statement {item['other']!r}")
            operands = tuple(each.strip() for each in _OPERAND.findall(parts["operands"]))
            span = item.start("other"), item.end()
            entry.statements.append(
                Statement(parts["guard"], parts["opcode"], operands, scope, frames, span)
            )


def _items(code: str, position: int) -> Iterator[tuple[Scope, re.Match[str]]]:
    scope: Scope = ()
    numbers = count()
    while item := _ITEM.match(code, position):
        position = item.end()
        if item["brace"] == "{":
            scope = (*scope, next(numbers))
        elif item["brace"] and not scope:
            return
        elif item["brace"]:
            scope = scope[:-1]
        else:
            yield scope, item
    raise InputError("kernels: the PTX ends in the middle of a kernel")


def _variable(declaration: str) -> Variable:
    found = _VARIABLE.fullmatch(declaration.strip())
    if found is None:
        raise InputError(f"kernels: cannot read the PTX declaration {declaration.strip()!r}")
    width = int(found["bits"]) // 8
    size_bytes = width * int(found["count"] or 1)
    return Variable(found["space"], found["name"], size_bytes, int(found["align"] or width))
