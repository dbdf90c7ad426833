import pytest

from pdsim.core.errors import InputError
from pdsim.protocols.model import Model, Protocol
from pdsim.protocols.ops import Forget, Load, Store, word
from pdsim.search.exhaustive.check import check_model
from tests.protocols.cases import check, scenario


def check_programs(*programs, private_to=None, **keys):
    class Programs(Protocol):
        def setup(self):
            self.memory = self.region("memory", 128, private_to=private_to)

        def actors(self):
            return {f"rank {r}": lambda p=p: p(self.memory) for r, p in enumerate(programs)}

    return check_model(Model(Programs(scenario(**keys))))[0]


def test_state_counts():
    """A change here is a change to the model or to a reduction, and needs a reason."""
    assert check().states == 58
    assert check(ranks=3, calls=[2, 1, 1, 2]).states == 1162


def test_it_states_what_it_covered():
    result = check(memory_model="sc", ignore=["crash"])
    assert result.memory_model.startswith("sequentially consistent")
    assert "2 ranks" in result.bounds and "ignoring crash" in result.bounds
    assert "not any library's own kernel" in result.notes[-1]


@pytest.mark.parametrize("limit", [{"max_states": 50}, {"max_memory_mb": 51}])
def test_a_limit_is_never_a_pass(limit):
    result = check(ranks=3, **limit)
    assert result.verdict == "inconclusive"
    assert next(iter(limit)) in result.notes[0]


def test_a_limit_after_a_finding_only_costs_the_shortest():
    result = check(ranks=3, buffers=2, max_states=3000)
    assert (result.verdict, result.shortest) == ("deadlock", False)
    assert "a shorter one may exist" in result.notes[0]


def test_a_program_without_end_is_inconclusive():
    def spins_by_itself(memory):
        while not any((yield Load("poll", memory.at()))):
            pass

    assert check_programs(spins_by_itself, max_states=500).verdict == "inconclusive"


def test_one_read_of_many_unsettled_words_is_inconclusive():
    def writes(memory):
        yield Store("write", {memory.at(): b"\1" * 128})

    def reads(memory):
        yield Load("read", memory.at(), 128)

    assert check_programs(writes, reads).verdict == "inconclusive"


def test_two_spins_on_one_word_cannot_both_lose_to_different_values():
    def racer(value):
        def program(memory):
            yield Store("write", {memory.at(): word(value)})
            yield Load("until mine", memory.at(), until=word(value).__eq__)

        return program

    assert len(check_programs(racer(1), racer(2)).finding.waits) == 1


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda memory: (Forget(0) for _ in range(2)), "twice"),
        (lambda memory: (op for op in [iter(())]), "yield from"),
        (lambda memory: (op for op in [Load("read", memory.at())]), "needs shared memory"),
    ],
)
def test_mistakes_in_a_program_are_named(program, cause):
    with pytest.raises(InputError, match=cause):
        check_programs(program, private_to="someone else")
