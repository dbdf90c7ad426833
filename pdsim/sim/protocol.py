"""Runs a flag protocol in SimPy: first any forced order, then by latencies."""

from collections.abc import Generator, Iterable
from hashlib import blake2b
from random import Random
from typing import Any

import simpy

from pdsim.core.problems import BadKey
from pdsim.patches.protocols import load_model
from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.evidence import finding_of
from pdsim.protocols.flashinfer.coverage import lines_not_run, scope_notes
from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.model import Model
from pdsim.protocols.ops import PACKET_BYTES, Choose
from pdsim.protocols.results import ProtocolResult
from pdsim.scenario.protocol_keys import Delay, ProtocolScenario, Turn

Process = Generator[simpy.Event, Any, None]


def run_in_simulator(scenario: ProtocolScenario) -> ProtocolResult:
    model = load_model(scenario)
    result = run_protocol(model, scenario)
    if scope := scope_notes([model]):
        missed = [] if result.finding else lines_not_run([model])
        result.notes += [f"Ran {model.bounds}.", *missed, *scope]
    return result


def run_protocol(model: Model, timing: ProtocolScenario) -> ProtocolResult:
    """`timing` supplies the seed, latencies, delays and schedule."""
    try:
        return Simulation(model, timing).run()
    except OutOfBudgetError as error:
        return ProtocolResult.of("sim", None, "", verdict="inconclusive", notes=[str(error)])


class Simulation:
    def __init__(self, model: Model, timing: ProtocolScenario) -> None:
        self.machine = Machine(model)
        self._timing = timing
        self._env = simpy.Environment()
        self._actors = {name: actor for actor, name in enumerate(model.names)}
        self._random = [Random(f"{timing.seed} {name}") for name in model.names]
        self._delays = {(self._actor(d.actor, "delays"), d.step): d for d in timing.delays}
        # A spin costs no events: the actor sleeps until one of its cells changes.
        self._watchers: dict[int, list[simpy.Event]] = {}
        self._notes: list[str] = []

    def run(self) -> ProtocolResult:
        self._env.process(self._main())
        self._env.run()
        machine = self.machine
        finding = finding_of(machine, timed=not self._timing.schedule)
        return ProtocolResult.of(
            "sim",
            finding,
            self._digest(),
            events=sum(map(len, machine.taken)),
            duration=machine.now_ns / 1e9,
            notes=self._notes,
        )

    def _main(self) -> Process:
        followed = 0
        for turn in self._timing.schedule:
            yield self._env.timeout(self._timing.latency.step_ns)
            followed += self._follow(turn)
        if missed := len(self._timing.schedule) - followed:
            self._notes.append(
                f"{missed} of the schedule's {len(self._timing.schedule)} turns did not fit this "
                "protocol, so the order differs from the saved one; `pdsim check` tries them all"
            )
        for actor, steps in enumerate(self.machine.taken):
            for taken in steps:
                self._send(taken, 0)
            self._env.process(self._act(actor))

    def _follow(self, turn: Turn) -> bool:
        """Best effort, so that a saved order can be tried on a repaired protocol."""
        machine = self.machine
        actor = self._actors.get(turn.actor)
        if actor is None:
            return False
        if turn.lands is not None:
            if turn.lands >= len(machine.taken[actor]):
                return False
            store = machine.taken[actor][turn.lands]
            self._land(store, sorted(store.in_flight) if turn.parts is None else list(turn.parts))
            return True
        machine.now_ns = int(self._env.now)
        taken = machine.try_step(actor, turn.choice)
        if taken and not turn.late:
            self._land(taken, sorted(taken.in_flight))
        return taken is not None and turn.does in ("", taken.step.op.what)

    def _act(self, actor: int) -> Process:
        machine = self.machine
        random = self._random[actor]
        latency = self._timing.latency
        while step := machine.next_step(actor):
            delay = self._delays.get((actor, len(machine.taken[actor])), Delay("", 0))
            jitter_ns = random.randint(0, latency.jitter_ns)
            yield self._env.timeout(latency.step_ns + jitter_ns + delay.stall_ns)
            while pending := machine.unflushed(actor, step):
                store, index = pending[-1]
                yield self._change_in([store.step.parts[index].cell])
            while step.outcome(machine.read(step)) is None:
                yield self._change_in(span.cell for span in step.reads)
            machine.now_ns = int(self._env.now)
            choice = random.randrange(step.op.options) if isinstance(step.op, Choose) else 0
            if taken := machine.try_step(actor, choice):
                self._send(taken, delay.land_ns)
                self._wake([span.cell for span in step.reads])

    def _send(self, store: Taken, extra_ns: int) -> None:
        """Each packet has its own flight time, and with `tear_ns` each word."""
        latency = self._timing.latency
        random = self._random[store.actor]
        cells_per_packet = PACKET_BYTES // self.machine.model.cell_bytes
        flights: dict[int, int] = {}
        arrivals: dict[int, list[int]] = {}
        for index in sorted(store.in_flight):
            packet = store.step.parts[index].cell // cells_per_packet
            if packet not in flights:
                flights[packet] = latency.store_ns + extra_ns + random.randint(0, latency.jitter_ns)
            tear_ns = random.randint(0, latency.tear_ns) if latency.tear_ns else 0
            arrivals.setdefault(flights[packet] + tear_ns, []).append(index)
        for flight_ns, indices in arrivals.items():
            self._env.process(self._fly(store, indices, flight_ns))

    def _fly(self, store: Taken, indices: list[int], flight_ns: int) -> Process:
        yield self._env.timeout(flight_ns)
        self._land(store, indices)

    def _land(self, store: Taken, indices: list[int]) -> None:
        indices = [index for index in indices if index in store.in_flight]
        if indices and not self.machine.failure:
            self.machine.now_ns = int(self._env.now)
            for index in indices:
                self.machine.land(store, index)
            self._wake([store.step.parts[index].cell for index in indices])

    def _change_in(self, cells: Iterable[int]) -> simpy.Event:
        event = self._env.event()
        for cell in cells:
            self._watchers.setdefault(cell, []).append(event)
        return event

    def _wake(self, cells: list[int]) -> None:
        for cell in cells:
            for event in self._watchers.pop(cell, ()):
                if not event.triggered:
                    event.succeed()

    def _actor(self, name: str, key: str) -> int:
        if name not in self._actors:
            raise BadKey((key,), f"there is no actor {name!r}; use {', '.join(self._actors)}")
        return self._actors[name]

    def _digest(self) -> str:
        digest = blake2b(self.machine.memory, digest_size=16)
        for event in self.machine.trace:
            taken, parts = (event, []) if isinstance(event, Taken) else (event.store, event.parts)
            digest.update(repr((event.at_ns, taken.actor, taken.step.op.what, parts)).encode())
        return digest.hexdigest()
