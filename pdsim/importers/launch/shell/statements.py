"""Follows a script's flow of control. Where a condition cannot be decided, it goes every way."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from tree_sitter import Node

from pdsim.core.errors import InputError
from pdsim.importers.launch.launch import Found
from pdsim.importers.launch.shell.conditions import Truth, decide, matches, negated, operands_of
from pdsim.importers.launch.shell.syntax import source_of
from pdsim.importers.launch.shell.variables import ARGUMENTS, Value, Variables, indexed
from pdsim.importers.launch.shell.words import Words
from pdsim.importers.launch.unknown import is_wholly_unknown, unknown, unknowns_in

_MAX_STEPS = 200_000
_MAX_ROUNDS = 1024  # of a `while`; one that goes on waits, or restarts a server
_KEYED_ITEM = re.compile(r"\[(.*?)\]=(.*)", re.DOTALL)
_choices = count()

Arm = Callable[[], object]


class Jump(Exception):
    """`break`, `continue`, `return` or `exit`."""

    def __init__(self, kind: str, succeeded: bool = True) -> None:
        self.kind, self.succeeded = kind, succeeded


class Statements(ABC):
    def __init__(self, variables: Variables) -> None:
        self.variables, self.words = variables, Words(variables, self.substitute)
        self.found = Found()
        self.functions: dict[str, Node] = {}
        self.locals: list[dict[str, Value | None]] = []  # what each call must put back
        self.names: list[str] = []  # of the functions and loops around, outermost first
        self.doubts: list[str] = []  # on whether, or how often, the present statement runs
        self.arms: dict[int, int] = {}
        self.is_testing = False
        # Jumps that may have been taken: each one's kind and doubt, and the variables then.
        self._maybe_jumps: list[tuple[str, str, dict[str, Value]]] = []
        self._steps = count()

    @abstractmethod
    def command(self, node: Node) -> Truth: ...

    @abstractmethod
    def substitute(self, node: Node) -> str: ...

    @abstractmethod
    def place(self, node: Node) -> str: ...

    def all_doubts(self) -> list[str]:
        return self.doubts + [doubt for _, doubt, _ in self._maybe_jumps if doubt]

    def run(self, node: Node | None) -> Truth:
        if node is None:
            return True
        if next(self._steps) > _MAX_STEPS:
            raise InputError(f"the script runs past the limit of {_MAX_STEPS:,} steps")
        parts = node.named_children
        match node.type:
            case "command":
                return self.command(node)
            case "variable_assignment":
                self.assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                self.variables.values |= dict.fromkeys(map(source_of, parts), "")
            case "function_definition":
                self.functions[source_of(parts[0])] = node
            case "test_command":
                words = [self.words.whole(part) for part in operands_of(node)]
                return decide(words[1:-1], self.variables)
            case "compound_statement" if node.children[0].type == "((":
                return self._is_nonzero(source_of(node)[2:-2])
            case "negated_command":
                return negated(self.run(parts[0]))
            case "list":
                return self._list(node)
            case "if_statement":
                self._if([node, *(part for part in parts if part.type.endswith("_clause"))])
            case "case_statement":
                items = [part for part in parts if part.type == "case_item"]
                self._case(node, self.words.whole(parts[0]), items)
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._while(node)
            case "subshell":
                with self.subshell():
                    return self.run_all(parts)
            case "redirected_statement":
                truth = self.run(node.child_by_field_name("body"))
                for redirect in node.children_by_field_name("redirect"):  # `<<EOF && more`
                    self.run(redirect.child_by_field_name("right"))
                return truth
            case "program" | "compound_statement" | "do_group" | "pipeline" | "ERROR":
                return self.run_all(parts)
            case "variable_assignments" | "case_item":
                return self.run_all(parts)
        return True

    def run_all(self, nodes: Iterable[Node]) -> Truth:
        return [True, *(self.run(node) for node in nodes if node.type != "comment")][-1]

    def assign(self, node: Node) -> None:
        name, _, index = source_of(node.children[0]).removesuffix("]").partition("[")
        value, adds = node.child_by_field_name("value"), node.children[1].type == "+="
        array = self.variables.array(name) if name in self.variables.values else {}
        if value and value.type == "array":
            items = self.words.split(n for n in value.named_children if n.type != "comment")
            keyed = [match for item in items if (match := _KEYED_ITEM.fullmatch(item))]
            kept = array if adds else {}
            new = kept | {match[1]: match[2] for match in keyed}
            self.variables.set(name, new if keyed else indexed([*kept.values(), *items]))
        elif not index:
            text = self.words.whole(value)
            self.variables.set(name, array.get("0", "") + text if adds else text)
        elif (key := self.words.key(name, index)) is None:
            self.variables.set(name, unknown(f"${name} (filled as it runs)"))
        else:
            text = self.words.whole(value)
            self.variables.set(name, array | {key: array.get(key, "") + text if adds else text})

    def call(self, function: Node, arguments: list[str] | None) -> Truth:
        self.locals.append({ARGUMENTS: self.variables.values.pop(ARGUMENTS, None)})
        if arguments is not None:
            self.variables.set(ARGUMENTS, indexed(arguments))
        try:
            with self._named(source_of(function.named_children[0])):
                return self.until("return", partial(self.run, function.child_by_field_name("body")))
        finally:
            self.restore(self.locals.pop())

    def restore(self, saved: dict[str, Value | None]) -> None:
        values = self.variables.values | saved
        self.variables.values = {name: value for name, value in values.items() if value is not None}

    def until(self, kind: str, body: Callable[[], Truth]) -> Truth:
        """Runs the body, which this kind of jump leaves."""
        known = len(self._maybe_jumps)
        try:
            truth = body()
        except Jump as jump:
            if kind not in (jump.kind, "exit"):  # a stray `break` ends no more than the script
                raise
            truth = jump.succeeded
        left = [values for each, _, values in self._maybe_jumps[known:] if each == kind]
        self._maybe_jumps[known:] = [each for each in self._maybe_jumps[known:] if each[0] != kind]
        if left:
            self.variables.merge([self.variables.values, *left], f"set unless by a {kind}")
        return None if left else truth

    @contextmanager
    def subshell(self) -> Iterator[None]:
        values, jumps = dict(self.variables.values), list(self._maybe_jumps)
        with suppress(Jump):
            yield
        self.variables.values, self._maybe_jumps = values, jumps

    @contextmanager
    def doubting(self, doubt: str | None) -> Iterator[None]:
        before, self.doubts = self.doubts, [*self.doubts, doubt] if doubt else self.doubts
        try:
            yield
        finally:
            self.doubts = before

    @contextmanager
    def _named(self, name: str) -> Iterator[None]:
        self.names.append(name)
        try:
            yield
        finally:
            self.names.pop()

    def _declare(self, node: Node) -> None:
        flags = "".join(source_of(part) for part in node.children if part.type == "word")
        is_local = node.children[0].type not in ("export", "readonly") and "g" not in flags
        for part in node.named_children:
            is_assignment = part.type == "variable_assignment"
            name, equals, text = (
                source_of(part) if is_assignment else self.words.whole(part)
            ).partition("=")
            if not (name := name.rstrip("+").partition("[")[0]).isidentifier():
                continue
            if is_local and self.locals:
                self.locals[-1].setdefault(name, self.variables.values.get(name))
            if "A" in flags:
                self.variables.associative.add(name)
            if is_assignment:
                self.assign(part)
            elif equals or is_local:
                self.variables.set(name, text if equals or not {"a", "A"} & set(flags) else {})
            if "n" in flags and is_local:
                self.variables.set(name, self.variables.array(self.variables.text(name)))

    def _is_nonzero(self, expression: str) -> Truth:
        number = self.words.number(expression)
        return None if number is None else number != 0

    def _test(self, nodes: Iterable[Node]) -> Truth:
        was_testing, self.is_testing = self.is_testing, True
        try:
            return self.run_all(node for node in nodes if node.is_named)
        finally:
            self.is_testing = was_testing

    def _list(self, node: Node) -> Truth:
        left, right = node.named_children[0], node.named_children[-1]
        goes_on_if = any(part.type == "&&" for part in node.children)
        truth = self.run(left)
        if truth is not None:
            return self.run(right) if truth == goes_on_if else truth
        truths: list[Truth] = []
        arms: list[Arm] = [lambda: truths.append(self.run(right)), lambda: None]
        self._every_way(self._condition(node, [left]), arms)
        return not goes_on_if if truths == [not goes_on_if] else None

    def _if(self, clauses: list[Node]) -> None:
        if not clauses:
            return
        parts = [part for part in clauses[0].children if not part.type.endswith("_clause")]
        then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
        arms = partial(self.run_all, parts[then:]), partial(self._if, clauses[1:])
        self._choose(self._test(parts[:then]), *arms, clauses[0], parts[:then])

    def _case(self, node: Node, text: str, items: list[Node]) -> None:
        if items:
            patterns = map(self.words.whole, items[0].children_by_field_name("value"))
            truths = [matches(text, pattern, self.variables) for pattern in patterns]
            truth = True if True in truths else None if None in truths else False
            rest = partial(self._case, node, text, items[1:])
            self._choose(truth, partial(self.run, items[0]), rest, node, node.named_children[:1])

    def _choose(
        self, truth: Truth, then: Arm, otherwise: Arm, node: Node, test: list[Node]
    ) -> None:
        if truth is None:
            self._every_way(self._condition(node, test), [then, otherwise])
        else:
            (then if truth else otherwise)()

    def _condition(self, node: Node, test: list[Node]) -> str:
        names = self._unknowns_of(" ".join(map(source_of, test)))
        return f"the condition{f' on {names}' * bool(names)} at {self.place(node)}"

    def _every_way(self, cause: str, arms: list[Arm], doubt: str | None = None) -> None:
        doubt = doubt or f"it was counted, though {cause} cannot be decided"
        before, around, choice = self.variables.values, self.arms, next(_choices)
        outcomes, jumps = [], []
        for number, arm in enumerate(arms):
            self.variables.values, self.arms = dict(before), around | {choice: number}
            try:
                with self.doubting(doubt):
                    arm()
                outcomes.append(self.variables.values)
            except Jump as jump:
                jumps.append((jump, self.variables.values))
        self.arms = around
        last = None if outcomes else jumps.pop()
        for each, values in jumps:
            if each.kind != "exit":  # a failure ends a run, and does not shape it
                self._maybe_jumps.append((each.kind, doubt * each.succeeded, values))
        if last:
            raise last[0]
        self.variables.merge(outcomes, f"set under {cause}")

    def _for(self, node: Node) -> None:
        name, listed = source_of(node.named_children[0]), node.children_by_field_name("value")
        items = self.words.split(listed) if listed else [*self.variables.array(ARGUMENTS).values()]
        body = partial(self.run, node.child_by_field_name("body"))

        def rounds() -> Truth:
            for item in items:
                self.variables.set(name, item)
                if is_wholly_unknown(item) or "*" in item or re.search(r"\{.*\.\..*\}", item):
                    self._some_rounds(node, body, unknowns_in(item) or "its list")
                else:
                    self.until("continue", body)
            return True

        if listed or ARGUMENTS in self.variables.values or not self.variables.assumes_unset:
            with self._named(" ".join([name, *map(source_of, listed)])):
                self.until("break", rounds)

    def _while(self, node: Node) -> None:
        def clause(field: str) -> str:
            return "".join(map(source_of, node.children_by_field_name(field)))

        def holds() -> Truth:
            if node.type == "c_style_for_statement":
                return self._is_nonzero(clause("condition") or "1")
            truth = self._test(node.children_by_field_name("condition"))
            return negated(truth) if node.children[0].type == "until" else truth

        def rounds() -> Truth:
            maybe_jumps, after_first = len(self._maybe_jumps), None
            for _ in range(_MAX_ROUNDS):
                before, truth = dict(self.variables.values), holds()
                if truth is None:
                    self._some_rounds(
                        node, body, self._unknowns_of(clause("condition")) or "its end"
                    )
                if not truth:
                    return True
                self.until("continue", body)
                self.words.number(clause("update") or "0")
                may_break = any(each[0] == "break" for each in self._maybe_jumps[maybe_jumps:])
                if before == self.variables.values or (may_break and not clause("update")):
                    return True  # it waits, or restarts one server
                after_first = after_first or len(self.found.launches)
            if after_first and self.found.launches[after_first:]:
                del self.found.launches[after_first:]
                self.found.warnings.append(
                    f"{self.place(node)}: this loop has no end, and counts once"
                )
            return True

        body = partial(self.run, node.child_by_field_name("body"))
        self.words.number(clause("initializer") or "0")
        with self._named(clause("condition")):
            self.until("break", rounds)

    def _unknowns_of(self, condition: str) -> str:
        names = re.findall(r"\$\{?#?(\w+)|[<>]=? *([A-Z_][A-Z_0-9]*)\b", condition)
        texts = [text for pair in names for text in self.variables.array("".join(pair)).values()]
        commands = (unknown(f"$({name} ...)") for name in re.findall(r"\$\((\w+)", condition))
        return unknowns_in(*texts, *commands)

    def _some_rounds(self, node: Node, body: Callable[[], Truth], cause: str) -> None:
        loop = f"the loop at {self.place(node)}"
        doubt = f"{loop} was counted once, since {cause} is not known"
        self._every_way(loop, [partial(self.until, "continue", body), lambda: None], doubt)
