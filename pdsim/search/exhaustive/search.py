"""Breadth-first search over a space, remembering each state by a 128-bit hash."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b

from pdsim.core.findings import Verdict
from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.search.exhaustive.space import Move, Observation, Space, State, apply

# Among counterexamples of one length, the earliest of these is reported.
PRIORITY: tuple[Verdict, ...] = ("crash", "corruption", "deadlock")
OnProgress = Callable[[int, int | None], None]
_STATES_PER_REPORT = 2048
_REMEMBERED_STATE_BYTES = 130
_INTERPRETER_BYTES = 50 * 10**6


@dataclass(frozen=True)
class Path:
    verdict: Verdict
    moves: list[Move]
    final: list[Observation]  # what a deadlock needs memory to end up holding


class Search:
    """With `hasten`, moves that commute are made at once.

    That keeps every finding reachable and leaves far fewer states, but pads paths with steps
    that the finding does not need. Without it the first finding is a shortest one.
    """

    def __init__(self, space: Space, *, hasten: bool, on_progress: OnProgress | None) -> None:
        self._on_progress = on_progress
        self._space = space
        self._hasten = hasten
        self._hangs_count = "deadlock" not in space.model.keys.ignore
        self._seen: set[bytes] = set()
        self._parents = array("I")
        self._edges = array("I")  # which of its parent's successors each state is

    @property
    def states(self) -> int:
        return len(self._parents)

    def run(self, depth_limit: int | None = None) -> Path | None:
        start = self._space.start()
        found: dict[Verdict, int] = {}
        frontier: list[tuple[int, State]] = []
        self._visit(start, self._run_ahead(start, []), 0, 0, frontier, found)
        depth = 0
        while frontier and not found and depth != depth_limit:
            level, frontier = frontier[::-1], []
            while level:
                number, state = level.pop()
                for edge, (successor, moves) in enumerate(self._successors(state)):
                    self._visit(successor, moves, number, edge, frontier, found)
                self._check_limits((len(level) + len(frontier)) * (4 * len(state) + 180))
            depth += 1
        verdict = next((verdict for verdict in PRIORITY if verdict in found), None)
        return self._path(verdict, found[verdict]) if verdict else None

    def _visit(
        self,
        state: State,
        moves: list[Move],
        parent: int,
        edge: int,
        frontier: list[tuple[int, State]],
        found: dict[Verdict, int],
    ) -> None:
        digest = blake2b(state, digest_size=16).digest()
        if digest in self._seen:
            return
        self._seen.add(digest)
        number = len(self._parents)
        self._parents.append(parent)
        self._edges.append(edge)
        if self._on_progress and not self.states % _STATES_PER_REPORT:
            self._on_progress(self.states, None)
        if moves and moves[-1].failure:
            found.setdefault(moves[-1].failure.verdict, number)
        elif self._hangs_count and self._space.hang(state) is not None:
            found.setdefault("deadlock", number)
        else:
            frontier.append((number, state))

    def _successors(self, state: State) -> Iterator[tuple[State, list[Move]]]:
        for actor in self._space.actors:
            for move in self._space.moves(state, actor):
                successor = state[:]
                apply(successor, move)
                yield successor, self._run_ahead(successor, [move])

    def _run_ahead(self, state: State, moves: list[Move]) -> list[Move]:
        made = -1
        while self._hasten and made != len(moves):
            made = len(moves)
            for actor in self._space.actors:
                while not (moves and moves[-1].failure):
                    move = self._space.free_move(state, actor)
                    if move is None:
                        break
                    apply(state, move)
                    moves.append(move)
                    self._check_limits(0)
        return moves

    def _check_limits(self, frontier_bytes: int) -> None:
        keys = self._space.model.keys
        if self.states > keys.max_states:
            raise OutOfBudgetError(f"the search passed max_states ({keys.max_states:,})")
        held_bytes = self.states * _REMEMBERED_STATE_BYTES + self._space.table_bytes()
        if _INTERPRETER_BYTES + held_bytes + frontier_bytes > keys.max_memory_mb * 10**6:
            raise OutOfBudgetError(f"the search passed max_memory_mb ({keys.max_memory_mb:,})")

    def _path(self, verdict: Verdict, number: int) -> Path:
        edges = []
        while number:
            edges.append(self._edges[number])
            number = self._parents[number]
        state = self._space.start()
        path = self._run_ahead(state, [])
        for edge in reversed(edges):
            state, moves = list(self._successors(state))[edge]
            path += moves
        final = self._space.hang(state) if verdict == "deadlock" else None
        return Path(verdict, path, final or [])
