import pytest

from pdsim.patches.protocols import load_protocol
from pdsim.protocols.barriers import PhaseBarrier, SignalPad
from pdsim.protocols.model import Model
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_model
from tests.protocols.cases import scenario, verdict

DIRTY = {
    "algorithm": "phase-two-shot",
    "calls": [1, 1],
    "allocator": "dirty",
    "memory_model": "sc",
    "tearing": "none",
}


def verdict_of(protocol, **keys):
    return check_model(Model(protocol(scenario(**keys))))[0].verdict


@pytest.mark.parametrize(
    "algorithm",
    [
        "phase-two-shot",
        "counter-one-shot",
        "counter-two-shot",
        "signal-pad-one-shot",
        "signal-pad-two-shot",
        "flag-one-shot",
    ],
)
def test_each_is_correct_as_published(algorithm):
    assert verdict(algorithm=algorithm, calls=[2, 1, 3, 2], allocator="flags-zeroed") == "ok"
    assert verdict(algorithm=algorithm, calls=[2, 1], ranks=3) == "ok"


@pytest.mark.parametrize("start", [0, 1, 2, 7, 0x3F803F80])
def test_a_dirty_phase_passes_early_and_beyond_1_can_strand_a_rank(start):
    assert verdict(**DIRTY, dirty_word=start) == ("corruption" if start else "ok")
    stranded = verdict(**DIRTY, dirty_word=start, ignore=["corruption"])
    assert stranded == ("deadlock" if start > 1 else "ok")


def test_a_missing_release_shows_only_in_weak_memory():
    keys = {"algorithm": "counter-two-shot", "release": False}
    assert verdict(**keys) == "corruption"
    assert verdict(**keys, memory_model="sc") == "ok"


@pytest.mark.slow
def test_a_growing_grid_needs_the_unused_rows_current_before_the_own_row():
    own_row_last = load_protocol(load_scenario("phase-own-row-last"))

    class OwnRowOnly(own_row_last):
        def rows(self, block):
            return range(block.index, block.index + 1)

    keys = {"algorithm": "phase-two-shot", "calls": [1, {"packets": 2, "blocks": 2}]}
    assert verdict_of(own_row_last, **keys) == "ok"
    assert verdict_of(PhaseBarrier, **keys, memory_model="sc") == "corruption"
    assert verdict_of(OwnRowOnly, **keys) == "corruption"


def test_the_closing_barrier_protects_input_that_a_peer_still_reads():
    class NoClosingBarrier(SignalPad):
        def closing_barrier(self, block):
            yield from ()

    assert verdict_of(NoClosingBarrier, algorithm="signal-pad-one-shot") == "corruption"
