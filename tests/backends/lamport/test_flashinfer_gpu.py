"""FlashInfer's own kernels on the card, against the interpreter and the checker."""

from functools import partial

import pytest
from pdsim_backends.flashinfer.attempts import Lateness
from pdsim_backends.flashinfer.run import Trial
from pdsim_backends.protocols import run_on_gpu

from pdsim import api
from pdsim.patches.protocols import load_model
from pdsim.protocols.flashinfer.families import family_of
from pdsim.search.exhaustive.forced import run_in_order
from tests.kernels.faults import FAULTS, ONE, TWO
from tests.kernels.trees import HALF_FILL, KERNELS, installed_tree, real

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("lasting_context")]


def interpreted_outputs(keys):
    machine = run_in_order(load_model(keys), ())
    regions = {region.name: region for region in machine.model.protocol.regions}
    return {
        (call, rank): bytes(machine.memory[region.start :][: region.size_bytes])
        for call in range(len(keys.calls))
        for rank in range(keys.ranks)
        for region in [regions[f"rank {rank}'s output of call {call}"]]
    }


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("family", "algorithm"), KERNELS)
def test_the_interpreter_and_the_card_give_the_same_bits(gpu, family, algorithm, ranks, dtype):
    shape = {"calls": [5, 1, 2, 3], "token_packets": 8, "cluster_size": 2, "pdl": True}
    keys = real(family, algorithm, ranks=ranks, dtype=dtype, inputs="mixed", **shape)
    trial = Trial(gpu, family_of(keys))
    assert trial.run(Lateness(1)) is None
    assert trial.outputs == interpreted_outputs(keys)


@pytest.mark.parametrize(("family", "algorithm"), KERNELS)
def test_they_give_the_same_bits_for_a_token_of_4096_elements(gpu, family, algorithm):
    keys = real(family, algorithm, calls=[1], token_packets=512, cluster_size=4, inputs="mixed")
    trial = Trial(gpu, family_of(keys))
    assert trial.run(Lateness(0)) is None
    assert trial.outputs == interpreted_outputs(keys)


@pytest.mark.parametrize("family", ["fusion", "mnnvl"])
def test_the_watchdog_names_the_line_and_leaves_the_card_usable(family):
    finding = run_on_gpu(real(family, ONE, init=["fill", "barrier"])).finding
    assert finding.verdict == "deadlock" and ".cuh:" in finding.summary
    assert run_on_gpu(real(family, ONE)).verdict == "ok"


@pytest.mark.parametrize(("kernel", "expected"), HALF_FILL.items(), ids=str)
def test_the_16_bit_fill(kernel, expected):
    """tests/kernels holds the checker to the same table."""
    family, algorithm, dtype = kernel
    assert run_on_gpu(real(family, algorithm, dtype=dtype, fill="half")).verdict == expected


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("fusion-clear-one-short", []),
        ("fusion-poll-any-rank", []),
        ("fusion-unsanitized", []),
        ("mnnvl-no-broadcast-clear", []),
        ("mnnvl-two-buffers", []),  # this and the rest need a stall inside a kernel
        ("fusion-advance-without-wait", []),
        ("fusion-arrive-without-barrier", ["token_packets=64"]),
    ],
    ids=str,
)
def test_a_counterexample_is_confirmed_and_the_unedited_tree_survives_it(name, overrides, tmp_path):
    edit = FAULTS[name]
    copy = edit.applied(installed_tree(), tmp_path)
    checked = api.check(real(edit.family, edit.algorithm), kernels=copy, out=tmp_path)
    on_card = partial(api.run, checked.counterexample, overrides, backend="gpu")
    assert on_card().result.verdict == checked.verdict != "ok"
    assert on_card(kernels=installed_tree()).result.verdict == "ok"


@pytest.mark.parametrize(("family", "algorithm"), KERNELS)
def test_a_real_size_passes_with_each_rank_late(family, algorithm):
    calls = [3, 1, {"algorithm": ONE if algorithm == TWO else TWO, "packets": 3}, 2, 3]
    keys = real(family, algorithm, calls=calls, token_packets=512, cluster_size=4, pdl=True)
    result = run_on_gpu(keys)
    assert result.verdict == "ok" and "13 times with each rank late in turn" in result.notes[0]
