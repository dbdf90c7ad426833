"""Small, automatic changes to the engine's source."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType

import pdsim.engine

Change = Callable[[ast.AST], ast.AST]

PACKAGE = Path(pdsim.engine.__file__).parents[1]
# The disaggregated engine, and the shortcuts that are mixed into it.
SOURCES = (
    "engine/*.py",
    "engine/transfer/*.py",
    "shortcuts/*parking.py",
    "shortcuts/multi_step.py",
    "shortcuts/lookahead.py",
)
# These only word a finding or mark a state for the search, so no verdict can depend on them.
UNJUDGED_FUNCTIONS = {"stuck", "holds", "needs", "refuse", "why_refused", "reach", "__init__"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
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
    index: int  # of the node, in the order of `ast.walk`

    def apply(self) -> None:
        """Swaps the function's code in this process, for good."""
        _rewrite(self.path, {self.index: lambda node: mutate(node)[1]}, {self.function})


def mark(mutants: list[Mutant], ran: set[str]) -> None:
    """From now on, the engine adds a mutant's name to `ran` where the mutant would differ."""

    def marked(name: str, node: ast.AST) -> ast.AST:
        call = ast.parse(f"_mark({name!r})", mode="eval").body
        if isinstance(node, ast.stmt):
            return ast.If(ast.UnaryOp(ast.Not(), call), [node], [])
        return ast.BoolOp(ast.Or(), [call, node])

    for path in {each.path for each in mutants}:
        own = [each for each in mutants if each.path == path]
        _module(path)._mark = ran.add
        changes = {each.index: partial(marked, each.name) for each in own}
        _rewrite(path, changes, {each.function for each in own})


def mutate(node: ast.AST) -> tuple[str, ast.AST] | None:
    if isinstance(node, ast.Await) and ast.unparse(node).startswith("await self.vote("):
        _, reqs, poll = map(ast.unparse, node.value.args)
        return "skip a vote", ast.parse(f"list(map({poll}, {reqs}))", mode="eval").body
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        flipped = copy.copy(node)
        flipped.ops = [FLIPS[type(node.ops[0])]()]
        return "flip a comparison", flipped
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call | ast.Await)
    if (
        is_call and not any(f".{name}(" in ast.unparse(node) for name in ("reach", "refuse"))
    ) or isinstance(node, ast.Delete):
        # Kept under `if False`, so that the function's closure stays as it was.
        return "drop a statement", ast.If(ast.Constant(False), [node], [])
    return None


def mutants() -> Iterator[Mutant]:
    for path in sorted(path for pattern in SOURCES for path in PACKAGE.glob(pattern)):
        tree = ast.parse(path.read_text())
        indices = {id(node): index for index, node in enumerate(ast.walk(tree))}
        for name, function in _functions(tree):
            seen = Counter()
            for node in ast.walk(function):
                if change := mutate(node):
                    text = f"{name}: {change[0]}: {ast.unparse(node)[:70]}"
                    seen[text] += 1
                    text += f" (#{seen[text]})" * (seen[text] > 1)
                    yield Mutant(text, change[0], path, name, indices[id(node)])


def _functions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{node.name}.")
        elif isinstance(node, _FUNCTIONS) and node.name not in UNJUDGED_FUNCTIONS:
            yield prefix + node.name, node


def _module(path: Path) -> ModuleType:
    return import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))


def _find(code: CodeType, qualified_name: str) -> CodeType | None:
    if code.co_qualname == qualified_name:
        return code
    inner = (_find(each, qualified_name) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


def _rewrite(path: Path, changes: dict[int, Change], functions: set[str]) -> None:
    tree = ast.parse(path.read_text())
    nodes = list(ast.walk(tree))
    tree = _Replace({nodes[index]: change for index, change in changes.items()}).visit(tree)
    module_code = compile(ast.fix_missing_locations(tree), str(path), "exec")
    for function in functions:
        member = _module(path)
        for name in function.split("."):
            is_private = name.startswith("__") and not name.endswith("__")
            member = vars(member)[f"_{member.__name__}{name}" if is_private else name]
        member = getattr(member, "__func__", getattr(member, "fget", member))
        member.__code__ = _find(module_code, function)


class _Replace(ast.NodeTransformer):
    def __init__(self, changes: dict[ast.AST, Change]) -> None:
        self._changes = changes

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        change = self._changes.get(node)
        return ast.copy_location(change(node), node) if change else node
