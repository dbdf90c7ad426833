"""The same scheduler on every transport: its tokens must be the simulator's."""

from functools import cache

import pytest

from pdsim.core.errors import InputError
from tests.backends.support import (
    CPU_TRANSPORTS,
    GPU_TRANSPORTS,
    REAL_WORLDS,
    TOPOLOGIES,
    deployment_of,
    run_real,
    run_simulated,
    small_llama,
    world,
)

ALL_REDUCES = ("nccl", "nccl-window", "two-shot", "lamport", "custom", "deterministic", "mooncake")


def crowded(prefill, decode, **keys):
    """Chunked prompts, and more output than decode has room for, so that it must retract.

    The outputs are long beside a prefill, so requests run together however slow the machine is.
    """
    script = [
        {"at_s": 0, "input_tokens": tokens, "output_tokens": 44} for tokens in (9, 21, 6, 13, 17, 8)
    ]
    return deployment_of(
        page_size=4,
        prefill={"chunked_prefill_size": 16, "max_total_tokens": 256} | prefill,
        decode={"max_total_tokens": 88, "num_reserved_decode_tokens": 0, "clip_max_new_tokens": 1}
        | decode,
        timing={"prefill_ms": 1, "decode_ms": 2},
        workload={"script": script},
        **keys,
    )


def check_against_simulator(backend, deployment, record_property):
    simulated = run_simulated(deployment).result
    real = run_real(backend, deployment).result
    record_property("notes", "; ".join(real.notes))
    assert (real.verdict, real.finding) == ("ok", None)
    assert real.completed == simulated.completed == real.submitted
    assert real.tokens_digest == simulated.tokens_digest is not None
    return simulated, real


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("backend", REAL_WORLDS)
def test_tokens(backend, topology, record_property):
    record_property("row", topology)
    deployment = crowded(**TOPOLOGIES[topology])
    simulated, real = check_against_simulator(backend, deployment, record_property)
    assert simulated.retractions > 0
    assert real.retractions > 0


@pytest.mark.parametrize("backend", [world("cpu", name) for name in CPU_TRANSPORTS])
def test_two_replicas_a_side(backend, record_property):
    check_against_simulator(backend, crowded({"replicas": 2}, {"replicas": 2}), record_property)


@pytest.mark.parametrize("model", ["toy-mla", "toy-gqa"])
@pytest.mark.parametrize("backend", [world("cpu", "mooncake")])
def test_heads_that_several_ranks_hold(backend, model, record_property):
    deployment = crowded({"tp_size": 4}, {"tp_size": 1}, model=model)
    check_against_simulator(backend, deployment, record_property)


def check_all_reduce(backend, all_reduce, prefill_tp, record_property):
    record_property("row", f"{all_reduce}, TP {prefill_tp} to 2")
    sides = [{"tp_size": size, "all_reduce": all_reduce} for size in (prefill_tp, 2)]
    _, real = check_against_simulator(backend, crowded(*sides), record_property)
    assert f"all-reduce: {all_reduce}" in real.notes


@pytest.mark.parametrize("all_reduce", ALL_REDUCES, ids="by_{}_".format)
@pytest.mark.parametrize(
    "backend", [world("gpu", name) for name in GPU_TRANSPORTS if name not in ("gloo", "nixl")]
)
def test_all_reduce_at_tp2to2(backend, all_reduce, record_property):
    if (backend[1], all_reduce) != ("mooncake-intra", "mooncake"):
        check_all_reduce(backend, all_reduce, 2, record_property)
        return
    with pytest.raises(InputError, match="cannot run beside `--transport mooncake-intra`"):
        check_all_reduce(backend, all_reduce, 2, record_property)
    record_property("cell", "refused")


@pytest.mark.parametrize("all_reduce", ALL_REDUCES, ids="by_{}_".format)
@pytest.mark.parametrize("backend", [world("gpu", "mooncake")])
def test_all_reduce_at_tp4to2(backend, all_reduce, record_property):
    check_all_reduce(backend, all_reduce, 4, record_property)


@pytest.mark.parametrize("all_reduce", ["shm", "deterministic"])
@pytest.mark.parametrize("backend", [world("cpu", "gloo")])
def test_all_reduce_of_cpu_ranks(backend, all_reduce, record_property):
    check_all_reduce(backend, all_reduce, 4, record_property)


@cache
def serve_llama(backend, all_reduce, pp_size=1):
    """One request, so that the batches, and with them the rounding, are the same in every run."""
    side = {"tp_size": 2, "all_reduce": all_reduce}
    workload = {"script": [{"at_s": 0, "input_tokens": 200, "output_tokens": 8}]}
    deployment = small_llama(side | {"pp_size": pp_size}, side, workload=workload)
    result = run_real(backend, deployment).result
    assert (result.verdict, result.completed) == ("ok", 1)
    return result


@pytest.mark.parametrize("all_reduce", [*ALL_REDUCES, "quick"], ids="by_{}_".format)
@pytest.mark.parametrize("backend", [world("gpu", "mooncake")])
def test_llama_with_the_all_reduce_in_its_graphs(backend, all_reduce, record_property):
    """A sum of two has one order only, so every exact all-reduce must give the same tokens."""
    record_property("row", all_reduce)
    result = serve_llama(backend, all_reduce)
    if all_reduce == "quick":
        record_property("cell", "served; being lossy, its tokens are not compared")
        assert "all-reduce: custom, quick" in result.notes  # the vocabulary's gather stays exact
    else:
        if all_reduce == "mooncake":
            record_property("cell", "ok, but without graphs")
        assert f"all-reduce: {all_reduce}" in result.notes
        assert result.tokens_digest == serve_llama(backend, "nccl").tokens_digest


@pytest.mark.parametrize(
    "backend", [world("cpu", "mooncake"), world("gpu", "mooncake"), world("gpu", "nccl")]
)
def test_llama_in_two_pipeline_stages(backend, record_property):
    record_property("row", "two pipeline stages give the tokens of one")
    one_stage = serve_llama(backend, "nccl")
    assert serve_llama(backend, "auto", pp_size=2).tokens_digest == one_stage.tokens_digest
