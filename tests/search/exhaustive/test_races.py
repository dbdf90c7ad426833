"""The analysis of one run against the search of every state."""

from collections import Counter
from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from pdsim.patches.protocols import load_model
from pdsim.protocols.model import Model, Protocol
from pdsim.protocols.ops import Await, Fail, Fence, Load, Poll, Signal, Store, Update, number, word
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_model
from pdsim.search.exhaustive.determinate import survey
from pdsim.search.exhaustive.forced import run_in_order, schedule_from
from pdsim.sim.protocol import run_protocol
from tests.protocols.cases import BROKEN, scenario
from tests.search.exhaustive.test_reductions import Drawn


class Fitted(Protocol):
    """Drawn programs whose reads expect what one order gives them, so any other result fails."""

    def setup(self):
        self.memory, self.count = self.region("memory", 12, rank=0), self.counter("count")
        random, words, signals = Random(self.keys.seed), [0, 0, 0], 0
        self.programs = [[] for _ in range(random.choice([2, 2, 3]))]
        for _ in range(random.randint(3, 10)):
            program, at = random.choice(self.programs), random.randrange(3)
            kind = random.choice("sssffalwwwgpni")
            program.append((kind, at, (*words, signals), value := random.randint(1, 3)))
            words[at] = {"s": value, "a": words[at] + 1}.get(kind, words[at])
            signals += kind == "n"

    def actors(self):
        return {f"rank {r}": partial(self.run, steps) for r, steps in enumerate(self.programs)}

    def run(self, steps):
        for kind, at, words, value in steps:
            address, expected, seen = self.memory.at(4 * at), words[at], None
            match kind:
                case "s":
                    yield Store("store", {address: word(value)})
                case "f":
                    yield Fence()
                case "a":
                    yield Update("add", address, lambda old: old + 1, adds=1)
                case "l":
                    seen = number((yield Load("load", address)))
                case "w":
                    yield Load("spin", address, until=word(expected).__eq__)
                case "g":
                    yield Poll("reach", ((address, 4),), partial(at_least, expected))
                case "p":
                    places = (address, 4), (self.memory.at(4 * ((at + 1) % 3)), 4)
                    yield Poll("either", places, partial(either, expected, words[(at + 1) % 3]))
                case "n":
                    yield Signal("signal", self.count)
                case "i":
                    yield Await("await", self.count, min(words[3], value))
            if seen not in (None, expected):
                yield Fail("corruption", "another value")


def at_least(least, data):
    return number(data) >= least or None


def either(first, second, data):
    return number(data[:4]) == first or number(data[4:]) == second or None


def compared(model):
    found, verdict = survey(model), check_model(model)[0].verdict
    if found.failed:
        replay = run_protocol(model, replace(model.keys, schedule=schedule_from(found.failed)))
        assert "ok" not in (verdict, replay.verdict) and not replay.notes, model.keys
        return "failed"
    assert found.races or verdict == "ok", model.keys
    return f"unsettled and {verdict == 'ok'}" if found.races else "settled"


@pytest.mark.parametrize(
    "seeds", [range(250), pytest.param(range(250, 8000), marks=pytest.mark.slow)]
)
def test_drawn_programs(seeds):
    outcomes = Counter()
    for seed in seeds:
        keys = scenario(seed=seed, tearing=("word", "none")[seed % 5 == 0])
        outcomes[compared(Model((Drawn if seed % 10 == 1 else Fitted)(keys)))] += 1
    assert min(outcomes["settled"], outcomes["failed"]) > len(seeds) // 10


@pytest.mark.parametrize("name", [n for n in BROKEN if "alloc" not in n])
def test_every_bundled_bug_is_found_from_its_races(name):
    assert survey(load_model(load_scenario(name))).failed


@pytest.mark.parametrize("name", ["lamport-three-ranks", "lamport-mixed", "phase-own-row-last"])
def test_nothing_is_found_in_a_correct_protocol(name):
    assert not survey(load_model(load_scenario(name))).failed


def test_lamport_is_settled_by_one_run_at_a_size_that_no_search_of_states_reaches():
    model = load_model(scenario(ranks=8, calls=[2, 1, 1, 2], pdl=True))
    found = survey(model)
    assert not found.failed and not found.races
    assert found.steps == sum(map(len, run_in_order(model, ()).taken))
