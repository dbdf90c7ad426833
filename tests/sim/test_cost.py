from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.sim.cost import CostModel
from pdsim.sim.interconnect import Interconnect

DP_ATTENTION = "{tp_size: 16, dp_size: 8, enable_dp_attention: true}"
DEEPSEEK = ("model=deepseek-v3", f"prefill={DP_ATTENTION}")


STORED = f"hardware={Path(__file__).with_name('h100-sxm-v1.yaml')}"


def cost_of(*overrides):
    deployment = resolve(load_scenario({}, [*overrides, "decode.tp_size=16"], validate=False))
    return CostModel(deployment, "prefill")


def cost_of_toy(*overrides):
    return CostModel(resolve(load_scenario({"model": "toy"}, overrides)), "prefill")


MODELS = [
    cost_of(),
    cost_of("model=llama-3.1-70b", "prefill.tp_size=8", "quantization=fp8", "hardware=a100-sxm"),
    cost_of("prefill.pp_size=3"),
    cost_of(*DEEPSEEK),
    cost_of_toy(),
    cost_of_toy("timing={decode_ms: 1e-9}"),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(MODELS), st.integers(0, 4096), st.integers(0, 10**8), st.integers(0, 9999))
def test_decode_is_exactly_linear_and_everything_takes_time(cost, batch, context, others):
    step, growth = cost.decode_ns(batch, context, batch + others)
    assert cost.decode_ns(batch, context + batch, batch + others) == (step + growth, growth)
    chunks = [(context, batch)] if batch else []
    durations = step, cost.tick_ns, cost.copy_ns(context), cost.prefill_ns(chunks, batch + others)
    assert all(type(duration) is int and duration > 0 for duration in durations)
    assert type(growth) is int and growth >= 0


def test_fixed_timing():
    cost = cost_of_toy("timing={prefill_ms: 50, decode_ms: 10}", "prefill.pp_size=2")
    assert (cost.tick_ns, cost.prefill_ns([(0, 999)], 999)) == (1000, 25_000_000)
    assert cost.decode_ns(7, 12345, 7) == (10_000_000, 0)


@pytest.mark.parametrize(("tokens", "probed_ms"), [(1024, 25), (4096, 110), (8192, 233)])
def test_prefill_stays_near_the_h100_probe_that_set_the_default_efficiencies(tokens, probed_ms):
    assert cost_of(STORED).prefill_ns([(0, tokens)], tokens) / 1e6 == pytest.approx(
        probed_ms, rel=0.1
    )


def test_decode_cannot_beat_reading_its_weights_and_kv():
    floor_ns = (15.0e9 + 64 * 2000 * 131_072) / 3350
    assert floor_ns < cost_of().decode_ns(64, 64 * 2000, 64)[0] < 1.5 * floor_ns


def test_fp8_halves_what_it_should():
    plain_step, plain_growth = cost_of(STORED).decode_ns(8, 0, 8)
    assert 0.5 < cost_of(STORED, "quantization=fp8").decode_ns(8, 0, 8)[0] / plain_step < 0.65
    growth = cost_of(STORED, "kv_cache_dtype=fp8").decode_ns(8, 0, 8)[1]
    assert growth == pytest.approx(plain_growth / 2, abs=1)


def test_chunks_add_up_to_about_the_whole_prompt():
    cost = cost_of()
    chunked = sum(cost.prefill_ns([(start, 4096)], 4096) for start in range(0, 32768, 4096))
    assert 1 < chunked / cost.prefill_ns([(0, 32768)], 32768) < 1.02


@pytest.mark.parametrize("key", ["tp_size", "pp_size"])
def test_four_gpus_take_over_a_quarter_of_the_time(key):
    share = cost_of(f"prefill.{key}=4").prefill_ns([(0, 8192)], 8192)
    assert 0.25 < share / cost_of().prefill_ns([(0, 8192)], 8192) < 0.4


def test_an_idle_dp_group_pays_for_the_others_and_for_the_link():
    idle = [cost_of(STORED, *DEEPSEEK).decode_ns(0, 0, tokens)[0] for tokens in (1, 64, 4096)]
    assert idle[0] < idle[1] < idle[2]
    slow = cost_of(STORED, *DEEPSEEK, "link.bandwidth_gb_per_s=5").decode_ns(0, 0, 4096)[0]
    crossing_bytes = 58 * 2 * (4096 / 16) * 8 * 7168 * 2 / 2  # half of the peers are on its node
    assert slow - idle[2] == pytest.approx(crossing_bytes * (1 / 5 - 1 / 50), rel=0.05)


@pytest.mark.parametrize(("ranks", "measured_us"), [(2, 242), (4, 311), (8, 340)])
def test_all_reduce_of_65_mb_matches_vidurs_dgx_h100_timings(ranks, measured_us):
    deployment = resolve(load_scenario({}))
    wires = Interconnect(deployment.hardware, deployment.scenario.link)
    assert wires.all_reduce_ns(ranks, 65_404_928) / 1e3 == pytest.approx(measured_us, rel=0.05)
