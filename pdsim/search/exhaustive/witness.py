"""Turns a path into a schedule, by finding when each store must have landed for its reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from pdsim.protocols.cursor import Span
from pdsim.protocols.model import Model
from pdsim.scenario.protocol_keys import Turn
from pdsim.search.exhaustive.cells import Flight, Situation
from pdsim.search.exhaustive.search import Path

# What one move does to one cell; None if the move cannot happen in that situation.
Demand = Callable[[Situation], Situation | None]
Landings = tuple[tuple[int, Flight], ...]  # each with the position of the move that it follows


def schedule_of(model: Model, path: Path) -> tuple[Turn, ...]:
    landed: list[dict[tuple[int, int, int], list[int]]] = [defaultdict(list) for _ in path.moves]
    numbers = _step_numbers(path)
    for cell, demands in sorted(_demands(path, numbers).items()):
        value = model.initial_memory[cell * model.cell_bytes : (cell + 1) * model.cell_bytes]
        rounds: dict[int, int] = defaultdict(int)
        for position, flight in _solve(Situation(value), demands):
            assert flight.origin is not None
            number, index = flight.origin
            # Landings in one cell keep their order; those of different cells may share a turn.
            landed[position][rounds[position], flight.actor, number].append(index)
            rounds[position] += 1
    steps = {(m.actor, n): m.step for m, n in zip(path.moves, numbers, strict=True)}
    turns = []
    for move, number, groups in zip(path.moves, numbers, landed, strict=True):
        own = (0, move.actor, number)
        at_once = len(groups.get(own, ())) == len(move.step.parts)
        turns.append(Turn(model.names[move.actor], move.step.op.what, move.choice, not at_once))
        for key, parts in sorted(groups.items()):
            if key != own or not at_once:
                step = steps[key[1:]]
                some = None if len(parts) == len(step.parts) else tuple(sorted(parts))
                turns.append(Turn(model.names[key[1]], step.op.what, lands=key[2], parts=some))
    return tuple(turns)


def _step_numbers(path: Path) -> list[int]:
    counts: dict[int, int] = defaultdict(int)
    numbers = []
    for move in path.moves:
        numbers.append(counts[move.actor])
        counts[move.actor] += 1
    return numbers


def _demands(path: Path, numbers: list[int]) -> dict[int, list[tuple[int, Demand]]]:
    demands: dict[int, list[tuple[int, Demand]]] = defaultdict(list)
    for position, (move, number) in enumerate(zip(path.moves, numbers, strict=True)):
        for cell in move.step.flush:
            demands[cell].append((position, partial(_flushed, move.actor)))
        for index, part in enumerate(move.step.parts):
            flight = Flight(move.actor, part, (number, index))
            demands[part.cell].append((position, partial(Situation.issue, flight=flight)))
        outcome = move.step.outcome(b"".join(move.seen))
        assert outcome is not None
        for span, seen in zip(move.step.reads, move.seen, strict=True):
            demands[span.cell].append((position, partial(_read, span, seen, outcome.written)))
    for cell, each in demands.items():
        each.append((len(path.moves), _settled))
        final = [(span, seen) for span, seen in path.final if span.cell == cell]
        each += [(len(path.moves), partial(_read, span, seen, None)) for span, seen in final]
    return demands


def _solve(start: Situation, demands: list[tuple[int, Demand]]) -> Landings:
    """Depth first, landing each store as early as the later reads allow."""
    stack: list[tuple[int, Situation, Landings]] = [(0, start, ())]
    tried = set()
    while True:
        done, situation, landings = stack.pop()
        if done == len(demands):
            return landings
        if (done, situation) not in tried:
            tried.add((done, situation))
            stack += _options(demands, done, situation, landings)


def _options(
    demands: list[tuple[int, Demand]], done: int, situation: Situation, landings: Landings
) -> Iterator[tuple[int, Situation, Landings]]:
    """The preferred ones come last."""
    position, demand = demands[done]
    if (following := demand(situation)) is not None:
        yield done + 1, following, landings
    if done and demands[done - 1][0] != position:  # nothing lands in the middle of a move
        for flight, landed in situation.landings():
            yield done, landed, (*landings, (demands[done - 1][0], flight))


def _flushed(actor: int, situation: Situation) -> Situation | None:
    return situation if situation.holds_none_of(actor) else None


def _settled(situation: Situation) -> Situation | None:
    return None if situation.flights else situation


def _read(span: Span, seen: bytes, written: bytes | None, situation: Situation) -> Situation | None:
    if situation.value[span.start : span.stop] != seen:
        return None
    return situation if written is None else situation.write(span.start, written)
