"""Which statements differ between two source trees of an engine."""

import ast
import filecmp
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from pdsim.core.errors import InputError

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".so")
_ON_BASE = " of the base"


class Line(NamedTuple):
    """The first line of a statement."""

    file: str  # within the package
    number: int
    is_on_base: bool

    @classmethod
    def parse(cls, text: str, is_on_base: bool) -> "Line":
        file, _, number = text.rpartition(":")
        return cls(file, int(number), is_on_base)


@dataclass
class Changes:
    package: str = ""
    # The branch's new statements, and those that only the base has: in functions, and outside.
    called: set[Line] = field(default_factory=set)
    imported: set[Line] = field(default_factory=set)
    # What a changed condition or loop decides on. A run that gets there is worth going on from.
    governed: set[Line] = field(default_factory=set)
    compiled: list[str] = field(default_factory=list)  # files whose lines cannot be watched
    # Whether the two may differ in a run that reaches none of the branch's lines.
    differs_unseen: bool = False

    def watched(self, is_on_base: bool) -> dict[str, list[int]]:
        lines: dict[str, list[int]] = {}
        for line in sorted(self.called | self.imported | self.governed):
            if line.is_on_base == is_on_base:
                lines.setdefault(line.file, []).append(line.number)
        return lines

    def were_tested_by(self, ran: Collection[Line]) -> bool:
        """An import or a constant that ran says nothing of the changed function beside it."""
        if lines := self.called or self.imported:
            return not lines.isdisjoint(ran)
        return not self.compiled

    def not_run(self, ran: Collection[Line]) -> list[str]:
        """One entry for each file, with neighbours among the changed statements as ranges."""
        spans: dict[tuple[str, bool], list[list[int]]] = {}
        previous = None
        for line in sorted(self.called | self.imported, key=lambda each: (each[2], each)):
            if line not in ran:
                known = spans.setdefault((line.file, line.is_on_base), [])
                if known and previous and previous not in ran and line.number - known[-1][1] < 10:
                    known[-1][1] = line.number
                else:
                    known.append([line.number, line.number])
            previous = line
        told = [
            f"{self.package}/{file}:"
            + ",".join(str(first) if first == last else f"{first}-{last}" for first, last in each)
            + _ON_BASE * is_on_base
            for (file, is_on_base), each in spans.items()
        ]
        return told + [f"{self.package}/{file}, which is not Python" for file in self.compiled]


class _Statement(NamedTuple):
    text: str  # without its blocks, and with where it stands among those around it
    node: ast.AST
    line: int
    is_called: bool


def compare(branch: Path, base: Path) -> Changes:
    """Of two package folders. Comments, docstrings and layout are no change."""
    changes, ours, theirs = Changes(branch.name), _files(branch), _files(base)
    for file in sorted(ours | theirs):
        is_in_both = file in ours and file in theirs
        if is_in_both and _are_alike(branch / file, base / file):
            continue
        if file.endswith(".py"):
            new = _statements_in(branch / file) if file in ours else []
            old = _statements_in(base / file) if file in theirs else []
            _add(changes, file, new, old)
        elif is_in_both:  # a checkout lacks what a wheel has built
            changes.compiled.append(file)
    changes.differs_unseen |= bool(changes.imported or changes.compiled)
    return changes


def _files(folder: Path) -> set[str]:
    return {
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.endswith((".py", *_COMPILED)) and os.path.exists(os.path.join(parent, name))
    }


def _are_alike(one: Path, other: Path) -> bool:
    return one.samefile(other) or filecmp.cmp(one, other, shallow=False)


def _add(changes: Changes, file: str, new: list[_Statement], old: list[_Statement]) -> None:
    matcher = SequenceMatcher(None, [s.text for s in old], [s.text for s in new], autojunk=False)
    for action, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        if action == "equal":
            continue
        # One that takes the place of a single other is the same statement, changed.
        is_edit = old_to - old_from == new_to - new_from
        changes.differs_unseen |= action == "delete"
        for statements, is_on_base in ((new[new_from:new_to], False), (old[old_from:old_to], True)):
            for each in statements:
                lines = changes.called if each.is_called else changes.imported
                if is_on_base and is_edit:
                    lines = changes.governed if each.is_called else set()
                lines.add(Line(file, each.line, is_on_base))
                if isinstance(each.node, ast.If | ast.While | ast.For) and each.is_called:
                    blocks = filter(None, (each.node.body, each.node.orelse))
                    changes.governed.update(Line(file, b[0].lineno, is_on_base) for b in blocks)


def _statements_in(path: Path) -> list[_Statement]:
    try:
        return list(_walk(ast.parse(path.read_bytes(), str(path)), "", False))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _walk(parent: ast.AST, place: str, is_called: bool) -> Iterator[_Statement]:
    for block in _BLOCKS:
        for node in getattr(parent, block, ()):
            if _does_nothing(node):
                continue
            own = [(name, value) for name, value in ast.iter_fields(node) if name not in _BLOCKS]
            text = f"{place}/{block} {type(node).__name__} " + " ".join(_dump(v) for _, v in own)
            is_function = isinstance(node, _FUNCTIONS)
            line = node.body[0].lineno if isinstance(node, ast.match_case) else node.lineno
            yield _Statement(text, node, line, is_called or is_function)
            inner = node.name if is_function or isinstance(node, ast.ClassDef) else block
            yield from _walk(node, f"{place}/{inner}", is_called or is_function)


def _does_nothing(node: ast.AST) -> bool:
    """At run time. Nothing may be compiled in before a `__future__` import, either."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.ImportFrom(module="__future__"):
            return True
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
            return True
    return False


def _dump(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_dump, value))}]"
    return ast.dump(value) if isinstance(value, ast.AST) else repr(value)
