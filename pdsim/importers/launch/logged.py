"""A server's arguments, from the line that it logs as it starts."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

from pdsim.importers.launch import sglang_flags, vllm_flags
from pdsim.importers.launch.launch import Launch
from pdsim.importers.launch.programs import text_of

MARKS = re.compile(r"(server_args=(?:ServerArgs\(|\{)|non-default args: \{)(?=['\"]?\w+['\"]?[=:])")
_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"()\[\]{},]+|.""")
_FIELD = re.compile(r"""\s*['"]?(\w+)['"]?\s*[=:]\s*(.*?)\s*""", re.DOTALL)
_OBJECT = re.compile(r"\w+\((?=\w+=)")
_IDENTITY = ("--host", "--port", "--disaggregation-mode", "--node-rank", "--data-parallel-rank")
_MAX_VALUE_CHARACTERS = 2**14


def logged_launch(text: str) -> Launch | None:
    """Of a line without its prefixes. None for any other line."""
    mark = MARKS.search(text)
    if not mark:
        return None
    fields, is_whole = _fields(text[mark.end() :])
    values = {"--" + name.replace("_", "-"): _value(value) for name, value in fields.items()}
    flags = {name: text_of(value) for name, value in values.items() if value is not None}
    if mark[0].startswith("server_args"):
        flags = sglang_flags.as_given(flags)
        launch = Launch("sglang", flags, sglang_flags.role_of(flags))
    else:
        flags = {vllm_flags.full_name(name): value for name, value in flags.items()}
        launch = Launch("vllm", flags, vllm_flags.role_of(flags))
    launch.identity = " ".join(text_of(values.get(name)) for name in _IDENTITY) + f" {launch.role}"
    if not is_whole:
        last = next(reversed(fields), "the start")
        launch.doubts.append(f"the logged arguments are cut off after {last}")
    return launch


def _fields(text: str) -> tuple[dict[str, str], bool]:
    """Up to the closing bracket, and whether there was one. Python cannot parse every repr."""
    parts = list(_parts(text))
    fields = (_FIELD.fullmatch(part) for part in parts if part is not None)
    is_whole = None in parts and not any(part and part.strip() == "..." for part in parts)
    return {field[1]: field[2] for field in fields if field}, is_whole


def _parts(text: str) -> Iterator[str | None]:
    depth = start = 0
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
        if depth < 0 or (depth == 0 and piece[0] == ","):
            yield text[start : piece.start()]
            start = piece.end()
        if depth < 0:
            yield None
            return


def _value(text: str, depth: int = 2) -> Any:
    if depth and (start := _OBJECT.match(text)):
        fields = _fields(text[start.end() :])[0]
        return {name: _value(value, depth - 1) for name, value in fields.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text[:_MAX_VALUE_CHARACTERS])
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
