"""What a production engine, its experts and its hardware do to the time of a pass."""

import re

import pytest

import pdsim
from pdsim.scenario.resolve import resolve
from pdsim.sim.cost import CostModel


def costs(role, **keys):
    return CostModel(resolve(pdsim.load(keys)), role)


def wide_step_ns(batch_size, hardware="h100-sxm", link_gb_per_s=50, **keys):
    """Of DeepSeek-V3 on 32 GPUs."""
    side = {"tp_size": 32, "dp_size": 32, "enable_dp_attention": True, "ep_size": 32} | keys
    link = {"bandwidth_gb_per_s": link_gb_per_s}
    cost = costs(
        "decode", model="deepseek-v3", hardware=hardware, link=link, prefill=side, decode=side
    )
    return cost.decode_ns(batch_size, 1000 * batch_size, 32 * batch_size)[0]


def test_small_prefills_wait_for_the_host_unless_they_replay_a_graph():
    sglang, vllm = (costs("prefill", engine=name) for name in ("sglang", "vllm"))
    assert sglang.prefill_ns([(0, 8)], 8) == sglang.prefill_ns([(0, 128)], 128) > 20e6
    assert vllm.prefill_ns([(0, 8)], 8) < vllm.prefill_ns([(0, 128)], 128) < 10e6


def test_a_request_waits_for_http_and_the_tokeniser():
    def wait_ms(tokens):
        workload = {"requests": 1, "input_tokens": tokens, "output_tokens": 1}
        pass_ns = costs("decode", colocated=True).prefill_ns([(0, tokens)], tokens)
        result = pdsim.run({"colocated": True, "workload": workload}).result
        return result.median_ttft_ms - pass_ns / 1e6

    assert 5 < wait_ms(10) < wait_ms(4000) - 10


def test_the_network_matters_to_experts_only_beyond_an_nvlink_domain():
    assert wide_step_ns(128, "b200", 25) > 1.1 * wide_step_ns(128, "b200", 50)
    assert wide_step_ns(128, "gb200", 25) == wide_step_ns(128, "gb200", 50)


def test_two_batch_overlap_pays_for_large_batches_and_costs_small_ones():
    assert wide_step_ns(256, enable_two_batch_overlap=True) < wide_step_ns(256)
    assert wide_step_ns(4, enable_two_batch_overlap=True) > wide_step_ns(4)


def test_uneven_load_slows_a_large_batch():
    assert wide_step_ns(256, enable_eplb=False) > 1.1 * wide_step_ns(256, enable_eplb=True)


def test_an_overlap_with_nothing_to_hide_is_noted():
    cost = costs("decode", decode={"enable_two_batch_overlap": True})
    assert "batch overlap is ignored" in cost.notes()[0]


@pytest.mark.parametrize(("hardware", "is_faster"), [("b200", True), ("h100-sxm", False)])
def test_four_bit_weights_multiply_faster_only_where_the_gpu_has_the_format(hardware, is_faster):
    fp4, fp8 = (
        costs("prefill", hardware=hardware, quantization=name).prefill_ns([(0, 8192)], 8192)
        for name in ("fp4", "fp8")
    )
    assert (fp4 < fp8) == is_faster


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, r"is not measured.*off by \d+% in the median.*\(\d+ runs: dense"),
        ({"hardware": "a100-sxm"}, "none on A100"),
        ({"hardware": "h100-measured"}, "is measured.*counts no engine's HTTP"),
        ({"model": "toy"}, "predict no machine"),
    ],
)
def test_a_prediction_says_how_far_to_trust_it(keys, words):
    trust = pdsim.run(keys | {"workload": {"requests": 1}}).result.trust
    assert re.search(words, " ".join(trust))
