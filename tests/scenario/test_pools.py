"""What one GPU holds: its share of the weights, and its pools."""

import pytest

import pdsim
from pdsim.core.errors import InputError

WIDE = {"tp_size": 32, "dp_size": 32, "enable_dp_attention": True, "ep_size": 32}
MAMBA = {"base": "llama-3.1-8b", "full_attention_interval": 4, "mamba_d_state": 128}


def sizes(model, **side):
    return pdsim.describe({"model": model, "colocated": True, "decode": side}).decode


def test_a_rank_holds_whole_experts_and_all_else_of_its_attention_group():
    whole, expert_gb = sizes("deepseek-v3").weights_gb, 58 * 3 * 7168 * 2048 / 1e9
    rest = whole - 256 * expert_gb
    assert sizes("deepseek-v3", **WIDE).weights_gb == pytest.approx(rest + 8 * expert_gb)
    for redundant in (1, 32):
        held = sizes("deepseek-v3", **WIDE, ep_num_redundant_experts=redundant).weights_gb
        assert held == pytest.approx(rest + 9 * expert_gb)


def test_without_dp_attention_experts_take_the_same_room_either_way():
    split = sizes("qwen3-235b", tp_size=8).weights_gb
    assert sizes("qwen3-235b", tp_size=8, ep_size=4).weights_gb == pytest.approx(split)


@pytest.mark.parametrize(
    ("model", "side", "cause"),
    [
        ("llama-3.1-8b", {"tp_size": 2, "ep_size": 2}, "has no experts"),
        ("qwen3-235b", {"tp_size": 8, "ep_size": 3}, "decode.ep_size: 3 must divide tp_size 8"),
        ("qwen3-235b", {"ep_num_redundant_experts": 8}, "set ep_size too"),
        ("qwen3-235b", WIDE | dict.fromkeys(("tp_size", "dp_size", "ep_size"), 256), "128 experts"),
        ("toy", {"all_reduce": "quick"}, "quick rounds its sums"),
    ],
)
def test_refusals(model, side, cause):
    with pytest.raises(InputError, match=cause):
        sizes(model, **side)


def test_windows_get_sglangs_share_or_what_the_requests_can_use():
    side = sizes("gpt-oss-120b")
    free_bytes = (side.usable_gb - side.weights_gb) * 1e9
    assert side.max_total_tokens == pytest.approx(free_bytes / (1.8 * 36864), abs=2)
    assert side.window_tokens == pytest.approx(0.8 * side.max_total_tokens, abs=2)
    few = sizes("gpt-oss-120b", max_running_requests=10)
    assert few.window_tokens == 10 * 130 + 2 * 8192
    assert few.window_tokens + few.max_total_tokens == pytest.approx(free_bytes / 36864, abs=2)


def test_state_limits_the_running_requests():
    description = pdsim.describe({"model": MAMBA})
    side, state_bytes = description.decode, description.state_bytes_per_request
    assert state_bytes == 24 * 8192 * (128 * 4 + 3 * 2)
    kv_bytes = side.max_total_tokens * side.kv_bytes_per_token
    assert side.state_slots * state_bytes == pytest.approx(0.9 * kv_bytes, rel=0.01)
    assert side.max_running_requests == side.state_slots < 2048
    assert sizes(MAMBA, max_running_requests=8).state_slots == 8


def test_a_model_without_kv_runs():
    scenario = {"model": MAMBA | {"every_layer": "mamba"}, "workload": {"requests": 3}}
    assert pdsim.describe(scenario).kv_bytes_per_token == 0
    assert pdsim.run(scenario).result.completed == 3


def test_a_pool_is_capped_at_what_fits():
    description = pdsim.describe({"decode": {"max_total_tokens": 10**7}})
    fitting = description.prefill.max_total_tokens
    assert description.decode.max_total_tokens == fitting
    assert description.notes == [
        f"decode.max_total_tokens is {fitting:,}, which is all that fits, not 10,000,000"
    ]


def test_the_fullest_pipeline_stage_sizes_the_pool():
    model = {"base": "llama-3.1-8b", "attn_layer_indices": [0, 1, 2, 31], "mamba_d_state": 16}
    prefill = pdsim.describe({"model": model, "prefill": {"pp_size": 2}}).prefill
    assert prefill.kv_bytes_per_token == 3 * 4096
