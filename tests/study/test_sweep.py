"""What a sweep finds, against queueing arithmetic and against plain runs."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import pdsim
from pdsim.report.sweep import render_sweep, sweep_csv
from pdsim.scenario.schema import Scenario
from pdsim.study.sweep.early_end import CannotPass, LateRequests
from pdsim.study.sweep.ladder import climb
from pdsim.study.sweep.layouts import layouts_of
from pdsim.study.sweep.ranking import ties_of
from pdsim.study.sweep.result import Objectives
from pdsim.workloads import open_workload

PREFILL_MS, TTFT_MS = 50, 300
# A prompt fills a batch, so prefill is one server with a fixed service time.
ONE_SERVER = {
    "timing": {"prefill_ms": PREFILL_MS, "decode_ms": 1},
    "link": {"latency_us": 1},
    "prefill": {"chunked_prefill_size": 16, "disable_overlap_schedule": True},
    "workload": {"input_tokens": 16, "output_tokens": 2},
}
BRIEF = {"ttft_ms": TTFT_MS, "requests": 40, "seeds": 1, "cost_error_percent": 0}


def named(result, name):
    return next(layout for layout in result.layouts if layout.name == name)


def one_server_attainment(scenario):
    """By Lindley's recursion, which shares only the arrivals with the simulator."""
    free_ms, met = 0, []
    for arrival in open_workload(scenario).arrivals():
        free_ms = max(free_ms, arrival.at_ns / 1e6) + PREFILL_MS
        met.append(free_ms - arrival.at_ns / 1e6 <= TTFT_MS)
    return 100 * sum(met) / len(met)


def test_the_rate_is_that_of_a_single_server_queue():
    result = pdsim.sweep(ONE_SERVER, **BRIEF | {"requests": 120, "seeds": 2, "tpot_ms": 1e4})
    layout = named(result, "1P(TP1) 1D(TP1)")
    assert layout.limit in ("prefill_waiting", "prefill_bootstrap")
    assert layout.lowest_per_s < layout.goodput_per_s < layout.highest_per_s
    assert layout.goodput_per_gpu == layout.goodput_per_s / 2
    for bracket in layout.seeds:
        assert 1 < bracket.failed.rate_per_s / bracket.passed.rate_per_s < 1.03
        passed, failed = (
            one_server_attainment(pdsim.load(ONE_SERVER, probe.overrides))
            for probe in (bracket.passed, bracket.failed)
        )
        assert failed < 90 <= passed


def test_plain_runs_of_a_trace_pass_at_the_rate_and_miss_at_the_next(tmp_path):
    rows = [f"{n + n % 5 / 3},{8 + n % 24},{2 + n % 3}\n" for n in range(120)]
    (trace := tmp_path / "t").write_text(
        "arrived_at,num_prefill_tokens,num_decode_tokens\n" + "".join(rows)
    )
    scenario = ONE_SERVER | {"workload": {"trace": str(trace)}}
    result = pdsim.sweep(scenario, **BRIEF | {"seeds": 2})
    assert result.notes[0].startswith("the trace brings 0.989 requests/s on average")
    for layout in result.layouts:
        for bracket in layout.seeds:
            for probe in bracket.passed, bracket.failed:
                requests = pdsim.run(scenario, layout.overrides + probe.overrides).requests
                met = sum(
                    each.first_token_ns - each.arrived_ns <= TTFT_MS * 1e6
                    and each.last_token_ns - each.first_token_ns <= 50e6 * (each.output_tokens - 1)
                    for each in requests
                )
                assert len(requests) == 40 and (met >= 36) == (probe is bracket.passed)


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["link.bandwidth_gb_per_s=0.02"], "prefill_transfer_kv_cache"),
        (["decode.max_total_tokens=600", "workload.output_tokens=80"], "decode_bootstrap"),
        (["timing.decode_ms=60"], "decode_running"),
        (["context_length=8"], "rejected"),
    ],
)
def test_the_limit_is_what_was_made_scarce(overrides, limit):
    result = pdsim.sweep(ONE_SERVER, overrides, **BRIEF | {"requests": 20})
    assert named(result, "1P(TP1) 1D(TP1)").limit == limit


@pytest.mark.parametrize(("decode_ms", "unseated_at"), [(30, set()), (45, {1.2})])
def test_an_error_in_the_costs_unseats_a_winner_that_is_near_an_objective(decode_ms, unseated_at):
    """A fifth more than 45 ms a step is past the TPOT objective, and the slower prefill wins."""
    timings = [{"prefill_ms": 20, "decode_ms": decode_ms}, {"prefill_ms": 240, "decode_ms": 1}]
    keys = BRIEF | {"requests": 20, "cost_error_percent": 20, "vary": {"timing": timings}}
    result = pdsim.sweep(ONE_SERVER, ["colocated=true", "workload.output_tokens=20"], **keys)
    lost = [case for case in result.cost_cases if '"prefill_ms":240' in case.winner]
    assert '"prefill_ms":20,' in result.winner and len(result.cost_cases) == 4
    assert {case.decode_scale for case in lost} == unseated_at
    assert result.winner_changes == bool(lost)


@pytest.mark.slow
def test_dropping_layouts_changes_no_leader_and_no_dropped_layout_would_have_led():
    timings = [{"prefill_ms": 50 + 15 * each, "decode_ms": 1} for each in (5, 0, 2, 9, 7)]
    keys = {"ttft_ms": TTFT_MS, "seeds": 1, "cost_error_percent": 0, "vary": {"timing": timings}}
    quick = pdsim.sweep(ONE_SERVER, **keys)
    full = pdsim.sweep(ONE_SERVER, full=True, **keys)
    assert (quick.winner, quick.baseline, full.dropped) == (full.winner, full.baseline, [])
    assert len(quick.layouts) + len(quick.dropped) == len(full.layouts)
    assert quick.simulated_requests < full.simulated_requests / 2
    assert {each.reason.rpartition("by ")[2] for each in quick.dropped} == {"arithmetic", "a run"}
    for dropped in quick.dropped:
        assert named(full, dropped.name).goodput_per_s < dropped.below_per_s
    assert "--full ranks them" in render_sweep(quick) and dropped.reason in sweep_csv(quick)


@pytest.mark.parametrize(("rate_per_s", "is_hopeless"), [(10, False), (40, True)])
def test_a_run_ends_early_only_if_it_cannot_pass(rate_per_s, is_hopeless):
    overrides = ["workload.requests=400", f"workload.rate_per_s={rate_per_s}"]
    late = LateRequests(Objectives(TTFT_MS, 50, 90), 400)
    assert (one_server_attainment(pdsim.load(ONE_SERVER, overrides)) < 90) == is_hopeless
    with pytest.raises(CannotPass) if is_hopeless else nullcontext():
        pdsim.run(ONE_SERVER, overrides, observers=[late])
    assert (late.submitted < 100) == is_hopeless


def test_runs_too_short_to_overload_a_layout_name_no_winner():
    result = pdsim.sweep(ONE_SERVER, **BRIEF | {"ttft_ms": 60_000, "tpot_ms": 1e4})
    assert (result.verdict, result.winner) == ("inconclusive", None)
    assert all(layout.lowest_per_s > 1000 / PREFILL_MS for layout in result.layouts)
    assert "No winner" in render_sweep(result)


def test_a_tie_is_judged_seed_by_seed():
    def layout(name, gpus, rates):
        seeds = [SimpleNamespace(goodput_per_s=rate) for rate in rates]
        return SimpleNamespace(name=name, gpus=gpus, seeds=seeds)

    ranking = [
        layout("best", 2, [20, 40]),
        layout("a rung behind once", 1, [9.8, 15]),
        layout("always behind", 1, [9, 18]),
    ]
    assert ties_of(ranking) == ["a rung behind once"]


def test_a_budget_gives_every_full_split_and_says_what_does_not_fit():
    fit, unfit = layouts_of(Scenario(model="llama-3.1-70b"), {}, [12], [1, 4, 8])
    assert {layout.name for layout in fit} == {
        "1P(TP4) 2D(TP4)",
        "2P(TP4) 1D(TP4)",
        "1P(TP4) 1D(TP8)",
        "1P(TP8) 1D(TP4)",
        "3 colocated(TP4)",
        "1 colocated(TP8)",
    }
    assert Counter(layout.gpus for layout in fit) == {12: 5, 8: 1}
    assert all("TP1" in layout.name and "do not fit" in layout.reason for layout in unfit)
    assert "12 colocated(TP1)" in [layout.name for layout in unfit]


def test_any_key_can_vary_and_the_baseline_drops_those_that_it_lacks():
    vary = {"link.latency_us": [1, 2], "page_size": [1, 16]}
    fit, _ = layouts_of(pdsim.load({"scheduler": "sglang-0.5.3"}), vary, [], [])
    assert len(fit) == 6
    assert [layout.name for layout in fit if layout.scenario.colocated] == [
        "2 colocated(TP1) page_size=1",
        "2 colocated(TP1) page_size=16",
    ]


@pytest.mark.parametrize("last_to_hold", [-101, -100, -37, 0, 1, 64, 99])
@pytest.mark.parametrize("start", [-500, 0, 90])
def test_the_ladder_ends_on_the_last_rung_that_holds(last_to_hold, start):
    def strain_at(rung):
        return 0.5 if rung <= last_to_hold else 40

    low, high = climb(strain_at, start, 1, range(-100, 100))
    assert low == (last_to_hold if last_to_hold >= -100 else None)
    assert high == (last_to_hold + 1 if last_to_hold < 99 else None)
