from pathlib import Path

import pytest

from tests.backends.support import ON_CPU, ON_GPU, deployment_of, pool

PROGRAMS = Path(__file__).with_name("coordinator_programs.py")
BACKENDS = [pytest.param("cpu", marks=ON_CPU), pytest.param("gpu", marks=ON_GPU)]


def call(backend, program, argument, tp_size):
    deployment = deployment_of(prefill={"tp_size": tp_size, "all_reduce": "nccl"})
    return pool(backend).call(deployment, f"{PROGRAMS}:{program}", "gloo", argument, 120)


@pytest.mark.parametrize("backend", BACKENDS)
def test_collectives_and_sends(backend):
    """The assertions are in the program."""
    assert len(call(backend, "tp_and_pp", backend, tp_size=4)) == 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_context_and_expert_groups(backend):
    members = call(backend, "context_and_experts", backend, tp_size=4)["prefill0/rank2"]
    assert members == {
        "attn_tp": [2, 3],
        "attn_cp": [0, 2],
        "moe_tp": [2, 3],
        "moe_ep": [0, 2],
        "moe_dp": [0, 2],
    }


@pytest.mark.real
def test_the_broadcast_ring():
    assert call("cpu", "ring", None, tp_size=4)["prefill0/rank1"] == "checked"
