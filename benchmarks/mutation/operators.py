"""Small, automatic changes to the engine's source."""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import CodeType

import pdsim.engine

ENGINE = Path(pdsim.engine.__file__).parent
# These only word a finding or mark a state for the search, so no verdict can depend on them.
UNJUDGED_FUNCTIONS = {"stuck", "holds", "needs", "reach", "__init__"}
FLIPS = {
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}


@dataclass(frozen=True)
class Mutant:
    name: str  # stable while the mutated code itself stays as it is
    kind: str
    path: Path
    function: str
    line: int
    index: int  # of the node, in the order of `ast.walk`

    def apply(self) -> None:
        """Swaps the function's code in this process, for good."""
        tree = ast.parse(self.path.read_text())
        target = list(ast.walk(tree))[self.index]
        tree = ast.fix_missing_locations(_Replace(target, mutate(target)[1]).visit(tree))
        member = import_module(f"pdsim.engine.{self.path.stem}")
        for name in self.function.split("."):
            member = vars(member)[name]
        member = getattr(member, "__func__", getattr(member, "fget", member))
        member.__code__ = _find(compile(tree, str(self.path), "exec"), self.function)


def mutate(node: ast.AST) -> tuple[str, ast.AST] | None:
    if isinstance(node, ast.Await) and ast.unparse(node).startswith("await self.vote("):
        _, reqs, poll = map(ast.unparse, node.value.args)
        return "skip a vote", ast.parse(f"list(map({poll}, {reqs}))", mode="eval").body
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        flipped = copy.copy(node)
        flipped.ops = [FLIPS[type(node.ops[0])]()]
        return "flip a comparison", flipped
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call | ast.Await)
    if (is_call and ".reach(" not in ast.unparse(node)) or isinstance(node, ast.Delete):
        # Kept under `if False`, so that the function's closure stays as it was.
        return "drop a statement", ast.If(ast.Constant(False), [node], [])
    return None


def mutants() -> Iterator[Mutant]:
    for path in sorted(ENGINE.glob("*.py")):
        tree = ast.parse(path.read_text())
        indices = {id(node): index for index, node in enumerate(ast.walk(tree))}
        for name, function in _functions(tree):
            seen = Counter()
            for node in ast.walk(function):
                if change := mutate(node):
                    text = f"{name}: {change[0]}: {ast.unparse(node)[:70]}"
                    seen[text] += 1
                    text += f" (#{seen[text]})" * (seen[text] > 1)
                    yield Mutant(text, change[0], path, name, node.lineno, indices[id(node)])


def _functions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if node.name not in UNJUDGED_FUNCTIONS:
                yield prefix + node.name, node


def _find(code: CodeType, qualified_name: str) -> CodeType | None:
    if code.co_qualname == qualified_name:
        return code
    inner = (_find(each, qualified_name) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, ast.copy_location(new, old)

    def visit(self, node: ast.AST) -> ast.AST:
        return self._new if node is self._old else self.generic_visit(node)
