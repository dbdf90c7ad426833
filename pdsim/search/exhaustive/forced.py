"""Runs a model with some events held back until others have happened."""

from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.model import Model
from pdsim.scenario.protocol_keys import Turn
from pdsim.search.exhaustive.races import Event, Order


def run_in_order(model: Model, order: Order) -> Machine:
    """Each actor runs until it is blocked, and stores land at once, as far as `order` allows.

    When nothing else can happen, the rest of `order` is given up.
    """
    return _Forced(model, order).run()


def schedule_from(machine: Machine) -> tuple[Turn, ...]:
    names, trace = machine.model.names, machine.trace
    turns: list[Turn] = []
    for event, previous in zip(trace, [None, *trace], strict=False):
        if isinstance(event, Taken):
            turns.append(Turn(names[event.actor], choice=event.choice, late=bool(event.step.parts)))
        elif previous is event.store and len(event.parts) == len(event.store.step.parts):
            turns[-1] = Turn(turns[-1].actor)
        else:
            store = event.store
            turns.append(Turn(names[store.actor], lands=store.number, parts=tuple(event.parts)))
    return tuple(turns)


class _Forced:
    def __init__(self, model: Model, order: Order) -> None:
        self._machine = Machine(model)
        self._awaited: dict[Event, list[Event]] = {}
        for first, second in order:
            self._awaited.setdefault(second, []).append(first)
        self._held: list[tuple[Taken, int]] = []

    def run(self) -> Machine:
        while True:
            while sum(map(self._run_actor, range(len(self._machine.taken)))):
                pass
            if not self._awaited or self._machine.failure:
                return self._machine
            self._awaited = {}
            self._land_what_may()

    def _run_actor(self, actor: int) -> int:
        machine = self._machine
        steps = machine.taken[actor]
        before = len(steps)
        while (step := machine.next_step(actor)) and self._may((actor, len(steps), None)):
            taken = None if machine.unflushed(actor, step) else machine.try_step(actor)
            if taken is None:
                break
            self._held += [(taken, part) for part in range(len(step.parts))]
            self._land_what_may()
        return len(steps) - before

    def _land_what_may(self) -> None:
        count = 0
        while count != len(self._held):
            count, held = len(self._held), self._held
            self._held = []
            blocked = set()  # a landing would take the actor's earlier stores to the cell along
            for store, part in held:
                place = store.actor, store.step.parts[part].cell
                if place in blocked or not self._may((store.actor, store.number, part)):
                    blocked.add(place)
                    self._held.append((store, part))
                else:
                    self._machine.land(store, part)

    def _may(self, event: Event) -> bool:
        return all(map(self._has_happened, self._awaited.get(event, ())))

    def _has_happened(self, event: Event) -> bool:
        actor, number, part = event
        steps = self._machine.taken[actor]
        return number < len(steps) and part not in steps[number].in_flight
