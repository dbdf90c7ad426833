"""The search with no reduction, as a reference.

Every landing is a transition of its own, memory holds plain bytes, no step is hastened, and no two
histories of an actor merge. Only the actors' steps are shared with the real checker.
"""

from collections import deque

from pdsim.protocols.ops import Choose, Fail
from pdsim.search.exhaustive.automaton import Automaton


def shortest_findings(model):
    """The fewest steps to each verdict that can be reached, and the number of states."""
    automaton = Automaton(model, merge=False)
    start = tuple(automaton.starts), model.initial_memory, ((),) * len(model.names)
    distance, shortest, queue = {start: 0}, {}, deque([start])
    while queue:
        state = queue.popleft()
        pending = [automaton.nodes[node].next for node in state[0]]
        verdicts = [each.verdict for each in pending if isinstance(each, Fail)]
        following = [] if verdicts else list(_successors(model, automaton, state))
        if not verdicts and not following and any(step and not step.idle for step in pending):
            verdicts = [] if "deadlock" in model.keys.ignore else ["deadlock"]
        for verdict in verdicts:
            shortest.setdefault(verdict, distance[state])
        for cost, successor in following:
            if distance[state] + cost < distance.get(successor, float("inf")):
                distance[successor] = distance[state] + cost
                queue.append(successor) if cost else queue.appendleft(successor)
    return shortest, len(distance)


def _successors(model, automaton, state):
    nodes, memory, flights = state
    width = model.cell_bytes
    for actor, own in enumerate(flights):
        for index, (cell, start, data) in enumerate(own):
            if not any(_bytes(width, *e) & _bytes(width, *own[index]) for e in own[:index]):
                rest = _with(flights, actor, own[:index] + own[index + 1 :])
                yield 0, (nodes, _write(memory, cell * width + start, data), rest)
        step = automaton.nodes[nodes[actor]].next
        if step is None or any(part.cell in step.flush for part in own):
            continue
        seen = b"".join(memory[c * width + a : c * width + b] for c, a, b in step.reads)
        if (outcome := step.outcome(seen)) is None:
            continue
        after = memory
        if outcome.written is not None:
            after = _write(
                memory, step.reads[0].cell * width + step.reads[0].start, outcome.written
            )
        issued = tuple(sorted(own + step.parts, key=lambda part: part.cell))
        for result in range(step.op.options) if isinstance(step.op, Choose) else [outcome.result]:
            moved = _with(nodes, actor, automaton.after(nodes[actor], result))
            yield 1, (moved, after, _with(flights, actor, issued))


def _bytes(width, cell, start, data):
    return set(range(cell * width + start, cell * width + start + len(data)))


def _write(memory, at, data):
    return memory[:at] + data + memory[at + len(data) :]


def _with(items, index, item):
    return (*items[:index], item, *items[index + 1 :])
