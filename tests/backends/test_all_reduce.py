"""Each all-reduce between real processes. The assertions on sums are in the programs."""

from pathlib import Path

import pytest
from pdsim_backends.launch.process import RankLost

from pdsim.core.errors import InputError
from tests.backends.support import ON_CPU, ON_GPU, deployment_of, pool, run_real, small_llama

PROGRAMS = Path(__file__).with_name("all_reduce_programs.py")
PLANTED = Path(__file__).with_name("planted_in_ranks.py")


def on(backend, *values):
    return pytest.param(backend, *values, marks={"cpu": ON_CPU, "gpu": ON_GPU}[backend])


def call(backend, program, ranks, argument=None):
    deployment = deployment_of(prefill={"tp_size": ranks, "all_reduce": "nccl"})
    returned = pool(backend).call(deployment, f"{PROGRAMS}:{program}", "gloo", argument, 300)
    return returned["prefill0/rank0"]


@pytest.mark.parametrize(
    ("backend", "forced", "for_bf16", "for_fp16"),
    [
        on("cpu", "auto", {"shm"}, "shm"),
        on("cpu", "nccl", {"gloo"}, "gloo"),
        on("cpu", "deterministic", {"deterministic"}, "deterministic"),
        on("gpu", "auto", {"custom"}, "custom"),
        on("gpu", "deterministic", {"deterministic"}, "deterministic"),
        on("gpu", "nccl", {"nccl"}, "nccl"),
        on("gpu", "nccl-window", {"nccl-window"}, "nccl-window"),
        on("gpu", "two-shot", {"two-shot"}, "nccl"),
        on("gpu", "multimem", {"multimem", "two-shot"}, "nccl"),
        on("gpu", "lamport", {"lamport"}, "lamport"),
        on("gpu", "mooncake", {"mooncake"}, "mooncake"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("ranks", [2, 4], ids="ranks{}".format)
def test_sums(backend, ranks, forced, for_bf16, for_fp16, record_property):
    record_property("row", forced)
    used = call(backend, "exact", ranks, forced)
    (algorithm,) = used["torch.bfloat16"]
    record_property("cell", f"ok, as {algorithm}")
    assert algorithm in for_bf16
    assert used["torch.float16"] == [for_fp16]


@pytest.mark.parametrize("backend", [on("cpu"), on("gpu")])
@pytest.mark.parametrize("ranks", [4], ids="ranks{}".format)
def test_deterministic_gives_the_same_bits_at_every_size(backend, ranks):
    call(backend, "deterministic", ranks)


@pytest.mark.parametrize("backend", [on("gpu")])
@pytest.mark.parametrize("ranks", [4, 2], ids="ranks{}".format)
def test_quick_keeps_within_its_error_bound(backend, ranks, record_property):
    share = call(backend, "quick", ranks)
    record_property("cell", f"ok: at worst {share:.0%} of it")
    assert 0.1 < share <= 1


def test_quick_is_refused_with_a_toy_model():
    with pytest.raises(InputError, match="quick"):
        deployment_of(decode={"tp_size": 2, "all_reduce": "quick"})


@pytest.mark.parametrize(
    ("backend", "forced", "saved"),
    [on("cpu", "shm", 1), on("gpu", "two-shot", 2), on("gpu", "nccl-window", 2)],
)
@pytest.mark.parametrize("ranks", [2], ids="ranks{}".format)
def test_a_tensor_from_the_pool_is_not_staged(backend, ranks, forced, saved):
    ordinary, pooled = call(backend, "copies", ranks, forced)
    assert ordinary - pooled == saved


@pytest.mark.parametrize("backend", [on("gpu")])
@pytest.mark.parametrize("ranks", [4], ids="ranks{}".format)
def test_an_absent_rank_is_named_after_a_replay(backend, ranks):
    with pytest.raises(RankLost, match=r"RanksMissing: the custom .* ranks \[3\] of its group\s*$"):
        call(backend, "replay_without_the_last_rank", ranks, "custom")


@pytest.mark.parametrize(
    ("backend", "forced", "patch"),
    [
        on("cpu", "shm", "SkipsItsAllReduces"),
        on("gpu", "custom", "SkipsItsReplays"),
        on("gpu", "lamport", "SkipsItsReplays"),
    ],
)
def test_an_absent_rank_is_a_deadlock_that_names_it(backend, forced, patch, record_property):
    record_property("row", f"an absent rank is a `deadlock` that names it, under {forced}")
    keys = {"patches": [f"{PLANTED}:{patch}"], "decode": {"tp_size": 2, "all_reduce": forced}}
    script = [{"at_s": 0, "input_tokens": 12, "output_tokens": 4}]
    build = small_llama if backend == "gpu" else deployment_of
    pool(backend).close()  # Lamport keeps the timeout that it first had
    pool.cache_clear()
    finding = run_real((backend, "gloo"), build(workload={"script": script}, **keys)).result.finding
    assert (finding.verdict, finding.summary) == (
        "deadlock",
        f"decode0/rank0 waits in the {forced} all-reduce for decode0/rank1",
    )
    if backend == "cpu":
        healthy = deployment_of(workload={"script": script}, decode=keys["decode"])
        assert run_real((backend, "gloo"), healthy).result.verdict == "ok"
