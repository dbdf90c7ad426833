"""Expands a command's words as Bash does: braces, parameters, substitutions, then splitting."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from tree_sitter import Node

from pdsim.core.keys import ROLES
from pdsim.importers.launch.shell.arithmetic import calculate
from pdsim.importers.launch.shell.parameters import edited
from pdsim.importers.launch.shell.syntax import parse, source_of
from pdsim.importers.launch.shell.variables import ARGUMENTS, MAX_WORDS, Variables, check_size
from pdsim.importers.launch.unknown import is_known, unknown, unknowns_in

_SUBSTITUTIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_BRACES = re.compile(r"\{(?:(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.(\d{1,9}))?|([^{}]*,[^{}]*))\}")
_DOLLAR = re.compile(
    r"\\[$`\\]|\$\w+|\$[#@*]|\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
)


class Piece(NamedTuple):
    text: str
    is_split: bool = False  # it came from a substitution outside quotes
    starts_word: bool = False  # it is a later item of "${array[@]}"
    is_bare: bool = False  # it was typed without quotes, so braces count


class Words:
    def __init__(self, variables: Variables, substitute: Callable[[Node], str]) -> None:
        self._variables, self._substitute = variables, substitute

    def split(self, nodes: Iterable[Node]) -> list[str]:
        words: list[str] = []
        separators = self._variables.values.get("IFS")
        gap = (
            f"[{re.escape(separators)}]+" if separators and isinstance(separators, str) else r"\s+"
        )
        for node in nodes:
            for pieces in islice(_with_braces(self._pieces(node)), MAX_WORDS + 1):
                words += _fields(pieces, gap)
            check_size(len(words))
        return words

    def whole(self, node: Node | None) -> str:
        """As in an assignment, where nothing is split."""
        return _joined(self._pieces(node)) if node else ""

    def within(self, text: str) -> str:
        """As in a here-document, where only `$` and a backslash count."""

        def expanded(match: re.Match[str]) -> str:
            if match[0].startswith("\\"):
                return match[0][1]
            return self.whole(parse(f"x={match[0]}").children[0].child_by_field_name("value"))

        return _DOLLAR.sub(expanded, text)

    def number(self, expression: str) -> int | None:
        return calculate(self.within(expression).replace('"', ""), self._variables)

    def key(self, name: str, index: str) -> str | None:
        if name in self._variables.associative:
            key = self.within(index).strip("\"'")
            return key if is_known(key) else None
        number = self.number(index)
        if number is not None and number < 0:
            number += len(self._variables.array(name))
        return None if number is None else str(number)

    def _pieces(self, node: Node, is_quoted: bool = False) -> list[Piece]:
        source = source_of(node)
        match node.type:
            case "raw_string":
                return [Piece(source if is_quoted else source[1:-1])]
            case "ansi_c_string":
                escaped = source[2:-1].encode("latin-1", "backslashreplace")
                return [Piece(codecs.decode(escaped, "unicode_escape", "replace"))]
            case "string":
                return self._string(node)
            case "concatenation" | "command_name" | "translated_string" | "variable_assignment":
                return [piece for part in node.children for piece in self._pieces(part, is_quoted)]
            case "expansion":
                return self._parameter(node, is_quoted)
            case "simple_expansion":
                name = source.partition("$")[2]
                if name in ("@", "*"):
                    return _items(self._variables.array(ARGUMENTS).values(), name, is_quoted)
                text = self._count(ARGUMENTS) if name == "#" else self._variables.text(name)
            case "command_substitution":
                text = self._substitute(node)
            case "arithmetic_expansion":
                source = source.strip()
                number = self.number(source[3:-2] if source.endswith("))") else source[2:-1])
                text = unknown(source) if number is None else str(number)
            case _:
                return [Piece(re.sub(r"\\(.)", r"\1", source), is_bare="\\" not in source)]
        return [Piece(text, is_split=not is_quoted)]

    def _string(self, node: Node) -> list[Piece]:
        source, pieces, at = node.text or b"", [], 1
        inner = [part for part in node.children if part.type in _SUBSTITUTIONS]

        def add_plain(end: int) -> None:
            if (plain := source[at:end].decode(errors="replace")) or not inner:
                pieces.append(Piece(re.sub(r'\\([$`"\\])', r"\1", plain)))

        for part in inner:
            # The grammar counts the spaces before a substitution as part of it.
            start = part.end_byte - len((part.text or b"").lstrip())
            add_plain(start - node.start_byte)
            pieces += self._pieces(part, is_quoted=True)
            at = part.end_byte - node.start_byte
        add_plain(-1)
        return pieces

    def _parameter(self, node: Node, is_quoted: bool) -> list[Piece]:
        parts, source = node.children[1:-1], source_of(node).strip()
        prefix = parts.pop(0).type if len(parts) > 1 and parts[0].type in ("#", "!") else ""
        unread = [Piece(unknown(source[:60]))]
        if not parts or node.has_error:
            return unread
        name, _, index = source_of(parts.pop(0)).removesuffix("]").partition("[")
        if name in ("@", "*"):
            name, index = ARGUMENTS, name
        is_all = index in ("@", "*")
        values = self._values(prefix, name, index)
        if values is None:
            return unread
        operator = parts[0].type if parts else ""
        if operator.removeprefix(":") in ("-", "=", "+"):
            text = "".join(values)
            is_empty = self._variables.is_empty(text) and bool(operator[0] == ":" or text)
            is_empty |= not text and name not in self._variables.values
            if is_empty != operator.endswith("+"):
                return self._alternative(name, text, operator, parts[1:], is_quoted)
            values = [] if is_empty else values
        elif operator not in ("", "?", ":?"):
            values = self._changed(values, parts, is_all, name == ARGUMENTS)
            if values is None:
                return unread
        return _items(values if is_all else values or [""], index, is_quoted)

    def _values(self, prefix: str, name: str, index: str) -> list[str] | None:
        array = self._variables.array(name)
        is_listed = is_known("".join(array.values())) or name in self._variables.associative
        if index in ("@", "*"):
            if prefix == "#":
                return [self._count(name)]
            return [*array.values()] if not prefix else [*array] if self._is_sized(name) else None
        if not index:
            text = self._count(ARGUMENTS) if name == "#" else self._variables.text(name)
        elif (key := self.key(name, index)) is None or not (key in array or is_listed):
            return None
        else:
            text = array.get(key, "")
        if prefix and not is_known(text):
            return None
        return [self._variables.text(text) if prefix == "!" else str(len(text)) if prefix else text]

    def _is_sized(self, name: str) -> bool:
        """An item that is unknown from end to end may be any number of them."""
        items = self._variables.array(name).values()
        return not any(not is_known(item[:1]) and item.endswith(unknown("")[1:]) for item in items)

    def _count(self, name: str) -> str:
        if name == ARGUMENTS and name not in self._variables.values:
            return "0" if self._variables.assumes_unset else unknown("$#")
        array = self._variables.array(name)
        if self._is_sized(name):
            return str(len(array))
        return unknown(f"the length of {unknowns_in(*array.values())}")

    def _alternative(
        self, name: str, text: str, operator: str, nodes: list[Node], is_quoted: bool
    ) -> list[Piece]:
        pieces = [piece for node in nodes for piece in self._pieces(node, is_quoted)]
        if operator.endswith("="):
            self._variables.set(name, _joined(pieces))
        if _joined(pieces) in ROLES:
            self._variables.note_choice(text, _joined(pieces))
        pieces = [
            piece._replace(is_split=not is_quoted) if piece.is_bare else piece for piece in pieces
        ]
        return [piece._replace(is_bare=False) for piece in pieces] or [Piece("", not is_quoted)]

    def _changed(
        self, values: list[str], parts: list[Node], is_all: bool, counts_from_one: bool
    ) -> list[str] | None:
        operator, operands = parts[0].type, [""]
        for part in parts[1:]:
            if part.type == operator[0] and len(operands) == 1:
                operands.append("")
            else:
                is_pattern = part.type == "regex"
                operands[-1] += self.within(source_of(part)) if is_pattern else self.whole(part)
        if not is_known("".join(operands + ([] if is_all and operator == ":" else values))):
            return None
        if operator != ":":
            texts = [edited(value, operator, operands) for value in values]
            return None if None in texts else [text or "" for text in texts]
        numbers = [self.number(operand or "0") for operand in operands]
        start, length = numbers[0], numbers[-1] if numbers[1:] else MAX_WORDS
        if start is None or length is None or not is_known("".join(values[:1])):
            return None
        start -= counts_from_one and start > 0
        return values[start:][:length] if is_all else [values[0][start:][:length]]


def _items(values: Iterable[str], index: str, is_quoted: bool) -> list[Piece]:
    if index == "*" and is_quoted:
        return [Piece(" ".join(values))]
    return [Piece(value, not is_quoted, bool(number)) for number, value in enumerate(values)]


def _joined(pieces: list[Piece]) -> str:
    return "".join(" " * piece.starts_word + piece.text for piece in pieces)


def _fields(pieces: list[Piece], gap: str) -> list[str]:
    words: list[str | None] = [None]
    for piece in pieces:
        words += [None] * piece.starts_word
        for number, text in enumerate(
            re.split(gap, piece.text) if piece.is_split else [piece.text]
        ):
            words += [None] * bool(number)
            if text or not piece.is_split:
                words[-1] = (words[-1] or "") + text
    return [word for word in words if word is not None]


def _with_braces(pieces: list[Piece]) -> Iterator[list[Piece]]:
    merged: list[Piece] = []
    for piece in pieces:
        if piece.is_bare and merged and merged[-1].is_bare:
            piece = piece._replace(text=merged.pop().text + piece.text)
        merged.append(piece)
    for at, piece in enumerate(merged):
        if piece.is_bare and (braces := _BRACES.search(piece.text)):
            for choice in _choices(*braces.groups()):
                text = piece.text[: braces.start()] + choice + piece.text[braces.end() :]
                yield from _with_braces(
                    [*merged[:at], piece._replace(text=text), *merged[at + 1 :]]
                )
            return
    yield merged


def _choices(first: str, last: str, step: str | None, listed: str | None) -> Iterable[str]:
    if listed is not None:
        return listed.split(",")
    sign, width = 1 if int(first) <= int(last) else -1, len(first) if first[0] == "0" else 0
    numbers = range(int(first), int(last) + sign, sign * (int(step or 1) or 1))
    return (str(number).zfill(width) for number in numbers)
