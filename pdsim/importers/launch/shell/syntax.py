"""Shell text as a tree."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pdsim.importers.launch.unknown import unknown

_PLACEHOLDER = re.compile(
    r"(?<![<\w])<[A-Za-z][\w./:|-]*( [\w./-]+){0,4}>(?![&>])|\{\{[^{}\"]*\}\}"
)
_CONTINUED = re.compile(r"(?<!\\)((?:\\\\)*)\\([ \t]+#.*|[ \t]*)$")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=1024)
def parse(text: str) -> Node:
    return _parser().parse(text.encode(errors="replace")).root_node


def as_typed(text: str) -> str:
    """Undoes what a web page or a chat does to a pasted command. Each keeps its line number."""
    text = re.sub(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])", "--", text.replace("\u00a0", " "))
    text = re.sub(r"(?m)^\$ |\ufeff|\\[ \t]+(?=--)|(?<![\w{$])10#(?=\$)", " ", text)
    text = re.sub(r"`[ \t]*#[^`\n]*`", "", text)  # a comment between continued lines
    text = _PLACEHOLDER.sub(lambda placeholder: unknown(placeholder[0]), text)
    lines: list[str] = []
    joined: list[str] = []
    for line in text.split("\n"):
        continued = None if line.lstrip().startswith("#") else _CONTINUED.search(line)
        if continued:
            joined.append(line[: continued.end(1)] + " " * bool(continued[2]))
        else:
            lines += ["".join(joined) + line, *[""] * len(joined)]
            joined = []
    return "\n".join([*lines, "".join(joined), ""])


def source_of(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def descendants(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.children)


def error_lines(root: Node) -> list[int]:
    nodes = descendants(root) if root.has_error else ()
    return sorted({line_of(node) for node in nodes if node.is_error or node.is_missing})


def redirects_of(command: Node) -> list[Node]:
    """The grammar hangs those of `a && b > log` on the whole list."""
    redirects, node = command.children_by_field_name("redirect"), command
    while parent := node.parent:
        if parent.type == "redirected_statement":
            redirects += parent.children_by_field_name("redirect")
        elif parent.type not in ("list", "pipeline") or node.next_sibling:
            break
        node = parent
    return redirects + [inner for r in redirects for inner in r.children_by_field_name("redirect")]


def is_piped(command: Node, redirects: list[Node]) -> bool:
    around = [command.parent, *(part for redirect in redirects for part in redirect.children)]
    return any(node and node.type == "pipeline" for node in around)


def comment_above(node: Node) -> str:
    while node.prev_named_sibling is None and node.parent:
        node = node.parent
    above = node.prev_named_sibling
    return source_of(above) if above and above.type == "comment" else ""
