"""Tells which of a few statements ran.

A call is compiled in before each, as its module is imported. A tracer would halve the speed of
every other line.
"""

import ast
import builtins
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_MARK = "__pdsim_ran__"
_RUNS_KEPT = 16


class LineWatch:
    def __init__(self, package_dir: Path, watched: dict[str, list[int]]) -> None:
        self.ran: dict[str, list[int]] = {}  # by `file:line`, the moments of its first runs
        self._moment: Callable[[], int] = lambda: 0
        self._files = {
            str(package_dir / file): (file, set(lines)) for file, lines in watched.items()
        }
        if watched:
            setattr(builtins, _MARK, self._mark)
            sys.meta_path.insert(0, self)

    def start(self, moment: Callable[[], int]) -> None:
        self.ran, self._moment = {}, moment

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin not in self._files:
            return None
        spec.loader = _MarkingLoader(name, spec.origin, _Marker(*self._files[spec.origin]))
        return spec

    def _mark(self, line: str) -> None:
        moments = self.ran.setdefault(line, [])
        if len(moments) < _RUNS_KEPT and (moment := self._moment()) not in moments[-1:]:
            moments.append(moment)


class _Marker(ast.NodeTransformer):
    def __init__(self, file: str, lines: set[int]) -> None:
        self._file, self._lines = file, lines

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if not isinstance(node, ast.stmt | ast.ExceptHandler) or node.lineno not in self._lines:
            return node
        line = ast.Constant(f"{self._file}:{node.lineno}")
        mark = ast.copy_location(ast.Expr(ast.Call(ast.Name(_MARK, ast.Load()), [line], [])), node)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):  # it runs when it is called
            node.body.insert(ast.get_docstring(node) is not None, mark)
        elif isinstance(node, ast.ExceptHandler):
            node.body.insert(0, mark)
        else:
            return [mark, node]
        return node


class _MarkingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, marker: _Marker) -> None:
        super().__init__(name, path)
        self._marker = marker

    def get_code(self, fullname: str) -> CodeType:
        """Past the bytecode cache, in both directions."""
        tree = ast.parse(self.get_data(self.path), self.path)
        self._marker.generic_visit(tree)
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)
