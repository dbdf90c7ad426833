import pytest
from pdsim_backends.lamport.replay import run_on_gpu

from pdsim.core.errors import InputError
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_protocol
from tests.protocols.cases import BROKEN, changed, repaired, scenario

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

WITH_KERNELS = [
    "subnormal-flushed-to-sentinel",
    "float-compare-matches-positive-zero",
    "clear-extent-from-current-call",
    "no-barrier-after-sentinel-fill",
    "message-exceeds-workspace",
    "two-streams-one-workspace",
    "review-no-device-sync",
    *(name for name in BROKEN if name.startswith("lamport") and "pdl" not in name),
]


def counterexample(name):
    return check_protocol(load_scenario(name))[1]


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_a_counterexample_reproduces_and_its_repair_survives_the_same_order(name):
    saved = counterexample(name)
    assert run_on_gpu(saved).verdict == BROKEN[name]
    assert run_on_gpu(repaired(saved)).verdict == "ok"


def test_a_spin_that_runs_out_names_rank_buffer_and_slot():
    saved = counterexample("lamport-two-buffers")
    simulated = check_protocol(saved)[0].finding
    real = run_on_gpu(saved).finding
    assert {(w.waiter, w.operation) for w in real.waits} == {
        (w.waiter, w.operation) for w in simulated.waits
    }


def test_a_blocking_copy_masks_the_missing_device_sync():
    saved = counterexample("review-no-device-sync")
    assert run_on_gpu(changed(saved, init=["fill", "blocking_copy", "barrier"])).verdict == "ok"


def test_the_fp32_fill_is_right_for_bf16():
    assert run_on_gpu(load_scenario("review-fp32-fill-on-bf16")).verdict == "ok"


def test_multicast_is_refused():
    with pytest.raises(InputError, match="all ranks refuse"):
        run_on_gpu(scenario(multicast=True))


def test_the_multicast_query_raises_on_a_card_without_multicast(gpu):
    if gpu.attribute("MULTICAST_SUPPORTED"):
        pytest.skip("this card has multicast")
    given = load_scenario("review-multicast-query")
    assert run_on_gpu(given).verdict == "crash"
    assert run_on_gpu(repaired(given)).verdict == "ok"
