"""The reduced search against the unreduced one: the same verdict at the same length."""

from collections import Counter
from functools import partial
from random import Random

import pytest

from pdsim.patches.protocols import load_model
from pdsim.protocols.model import Model, Protocol
from pdsim.protocols.ops import Choose, Fail, Fence, Load, Store, Update, number, word
from pdsim.search.exhaustive.check import check_model
from pdsim.search.exhaustive.search import PRIORITY
from tests.protocols.cases import scenario
from tests.search.exhaustive.unreduced import shortest_findings


def agreed_verdict(model):
    reachable, _ = shortest_findings(model)
    result, _ = check_model(model)  # which also replays its counterexample in the simulator
    expected = min(reachable, key=lambda v: (reachable[v], PRIORITY.index(v)), default="ok")
    assert (result.verdict, result.steps) == (expected, reachable.get(expected)), model.keys
    return expected


class Drawn(Protocol):
    """A few arbitrary operations on two words, so that nearly all of them race."""

    def setup(self):
        self.memory = self.region("memory", 8, rank=0)

    def actors(self):
        count = Random(self.keys.seed).choice([2, 2, 3])
        return {f"rank {rank}": partial(self.program, rank, 8 // count) for rank in range(count)}

    def program(self, rank, length):
        random = Random(f"{self.keys.seed} {rank}")
        total = 0
        for _ in range(length):
            total += (yield from self.operation(random)) or 0
        if total % 7 == random.randint(3, 6):
            yield Fail(random.choice(["corruption", "crash"]), "a forbidden total")

    def operation(self, random):
        offset, size = random.choice([(0, 4), (4, 4), (0, 8), (0, 8), (1, 1), (0, 1)])
        at, value = self.memory.at(offset), random.randint(1, 3)
        data = (word(value) * 2)[:size]
        match random.choice("sssfflllwuc"):
            case "s":
                yield Store("store", {at: data})
            case "f":
                yield Fence()
                yield Store("release", {at: data})
            case "l":
                return number((yield Load("load", at, size)))
            case "w":
                return number((yield Load("spin", at, size, until=lambda seen: seen != data)))
            case "u":
                aligned = self.memory.at(offset // 4 * 4)
                return (yield Update("swap", aligned, lambda old: None if old == 3 else value))
            case "c":
                return (yield Choose("choose"))
        return None


def drawn_programs(seeds):
    verdicts = Counter()
    for seed in seeds:
        random = Random(-seed)
        keys = scenario(
            seed=seed,
            memory_model=random.choice(["weak", "weak", "sc"]),
            tearing=random.choice(["word", "word", "none"]),
            ignore=random.choice([[], [], ["deadlock"], ["corruption", "crash"]]),
        )
        verdicts[agreed_verdict(Model(Drawn(keys)))] += 1
    return verdicts


def drawn_all_reduces(seeds):
    verdicts = Counter()
    for seed in seeds:
        draw = Random(seed).choice
        init = ["fill", "device_sync", "barrier"]
        keys = scenario(
            algorithm=draw(["lamport-one-shot"] * 3 + ["lamport-two-shot", "counter-two-shot"]),
            calls=draw([[1], [1, 1], [1, 1, 1]]),
            buffers=draw([1, 2, 2]),
            clear=draw(["next-call", "same-call"]),
            clear_extent=draw(["previous", "current"]),
            fill=draw(["word"] * 5 + ["element"]),
            init=draw([init, init, init, init[:2], init[::2]]),
            release=draw([True, False]),
            flag_tables=draw([1, 2]),
            memory_model=draw(["weak", "sc"]),
            tearing="none",
        )
        verdicts[agreed_verdict(load_model(keys))] += 1
    return verdicts


def test_drawn_programs():
    assert set(drawn_programs(range(120))) == {"ok", "deadlock", "corruption", "crash"}


def test_drawn_all_reduces():
    assert set(drawn_all_reduces(range(8))) == {"ok", "deadlock", "corruption"}


@pytest.mark.slow
def test_many_more_programs():
    assert min(drawn_programs(range(120, 1000)).values()) > 20


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(8, 30, 2))
def test_more_all_reduces(first_seed):
    drawn_all_reduces([first_seed, first_seed + 1])  # which asserts the agreement


@pytest.mark.slow
@pytest.mark.parametrize(("poll", "expected"), [("word", "ok"), ("first-word", "corruption")])
def test_a_torn_all_reduce(poll, expected):
    # Zeroed memory already holds this sentinel, which spares the reference a torn fill.
    keys = scenario(calls=[1], buffers=1, poll=poll, sentinel="positive-zero", init=[])
    assert agreed_verdict(load_model(keys)) == expected
