import pytest
from pdsim_backends.lamport.build import FUNCTIONS, compile_kernels
from pdsim_backends.lamport.replay import run_on_gpu

from pdsim.core.errors import InputError
from pdsim.scenario.load import load_scenario
from tests.protocols.cases import scenario


@pytest.mark.slow
@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"ranks": 16, "dtype": "fp16", "poll": "element", "clear": "same-call"},
        {"dtype": "fp32"},
    ],
    ids=str,
)
def test_the_kernels_compile_without_a_gpu(keys, forced):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin = compile_kernels(scenario(**keys), 90, forced=forced)
    assert all(f".text.{name}\0".encode() in cubin for name in FUNCTIONS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("signal-pad", "only the Lamport algorithms"),
        ("shm-ring", "only the Lamport algorithms"),
        ("lamport-pdl-early-read", "a forced overlap"),
        ("rendezvous-on-wrong-group", "a rendezvous beyond the group"),
    ],
)
def test_what_has_no_kernel_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        run_on_gpu(load_scenario(name))
