"""Turns each actor's generator into a step function over small integers.

A generator can be neither copied nor hashed, but it is deterministic: what it has been told so far
fixes what it does next. Each such history is a node, found when the search first reaches it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from pdsim.protocols.cursor import Cursor, Step
from pdsim.protocols.model import Model
from pdsim.protocols.ops import Fail


@dataclass(slots=True)
class Node:
    actor: int
    next: Step | Fail | None
    parent: int | None
    result: Hashable  # what the parent's step gave back
    cursor: Cursor | None  # paused here, until the first child takes it over
    children: dict[Hashable, int] = field(default_factory=dict)


class Automaton:
    def __init__(self, model: Model, *, merge: bool = True) -> None:
        self._model = model
        self._merge = merge
        self._merged: dict[tuple[int, Hashable], int] = {}
        self.nodes: list[Node] = []
        self.starts = [self._add(a, Cursor(model, a), None, None) for a in range(len(model.names))]

    def after(self, number: int, result: Hashable) -> int:
        node = self.nodes[number]
        if result not in node.children:
            cursor = node.cursor or self._replay(node)
            node.cursor = None
            cursor.advance(result)
            node.children[result] = self._add(node.actor, cursor, number, result)
        return node.children[result]

    def _add(self, actor: int, cursor: Cursor, parent: int | None, result: Hashable) -> int:
        number = len(self.nodes)
        if self._merge and cursor.identity is not None:
            known = self._merged.setdefault((actor, cursor.identity), number)
            if known != number:
                return known
        live = cursor if isinstance(cursor.next, Step) else None
        self.nodes.append(Node(actor, cursor.next, parent, result, live))
        return number

    def _replay(self, node: Node) -> Cursor:
        results = []
        while node.parent is not None:
            results.append(node.result)
            node = self.nodes[node.parent]
        cursor = Cursor(self._model, node.actor)
        for result in reversed(results):
            cursor.advance(result)
        return cursor
