"""The baseline gives the plain computation's tokens, and skipping changes nothing in it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import pdsim
from pdsim.core.events import Launched
from pdsim.engine.colocated.memory import ColocatedBatcher
from pdsim.engine.colocated.scheduler import ColocatedScheduler
from tests.engine.test_equivalence import SEEDED, assert_same_as_literal, scenarios
from tests.support import Log, simulate


@st.composite
def colocated(draw):
    keys = draw(scenarios())
    prefill = {
        "chunked_prefill_size": keys["prefill"]["chunked_prefill_size"],
        "disable_radix_cache": draw(st.sampled_from([False, False, True])),
        "enable_mixed_chunk": draw(st.booleans()),
    }
    # Admission that looks a short way ahead is what leads to retraction.
    decode = keys["decode"] | {"clip_max_new_tokens": draw(st.sampled_from([1, 1, 4096]))}
    return keys | {"colocated": True, "prefill": prefill, "decode": decode}


def test_tokens_equal_those_of_a_disaggregated_run():
    """The judge holds each run's tokens to the plain computation too."""
    results = []

    @settings(SEEDED, max_examples=40)
    @given(colocated())
    def check(keys):
        result = pdsim.run(keys).result
        assert (result.verdict, result.completed) == ("ok", result.submitted)
        plain = {key: keys[key] for key in ("model", "workload")}
        assert result.tokens_digest == pdsim.run(plain).result.tokens_digest is not None
        results.append(result)

    check()
    assert sum(result.retractions > 0 for result in results) >= 3
    assert sum(result.total_cached_tokens > 0 for result in results) >= 3


def test_skipping_agrees_with_literal_stepping():
    saved = []

    @settings(SEEDED, max_examples=40)
    @given(colocated(), st.sampled_from(["toy", "llama-3.1-8b"]))
    def check(keys, model):
        saved.append(assert_same_as_literal(keys | ({} if model == "toy" else {"model": model})))

    check()
    assert sum(events > 0 for events in saved) >= 15


@pytest.mark.parametrize("dp_size", [1, 2])
@pytest.mark.parametrize("overlap", [True, False])
def test_skipping_agrees_with_literal_stepping_under_load(overlap, dp_size):
    workload = {"input_tokens": 200, "output_tokens": 150, "requests": 30, "rate_per_s": 60}
    decode = {"max_total_tokens": 1500, "clip_max_new_tokens": 40, "num_reserved_decode_tokens": 8}
    decode |= {"tp_size": dp_size, "dp_size": dp_size, "enable_dp_attention": True}
    keys = {
        "colocated": True,
        "workload": workload | {"prefix_tokens": 50, "prefixes": 3},
        "decode": decode | {"disable_overlap_schedule": not overlap},
    }
    assert assert_same_as_literal(keys) > 100
    assert pdsim.run(keys).result.retractions


def test_a_prompt_holds_up_running_requests_for_all_its_chunks():
    log = Log()
    keys = ("prefill.chunked_prefill_size=100", "decode.disable_overlap_schedule=true")
    run = simulate([(0, 10, 5), (0.065, 250, 2)], *keys, colocated=True, observers=[log])
    prefills = [event.tokens for _, _, event in log.of(Launched, kind="prefill")]
    assert prefills == [10, 100, 100, 50]
    first, second = run.requests
    # Two steps, three chunks, and the other two steps.
    assert (first.last_token_ns - first.first_token_ns) / 1e6 == pytest.approx(190, abs=0.1)
    assert second.first_token_ns / 1e6 == pytest.approx(220, abs=0.1)
    assert run.result.ttft_breakdown_ms["prefill_forward"] == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize("key", ["prefill.enable_mixed_chunk=true", "engine=vllm"])
def test_running_requests_step_beside_a_prompts_chunks(key):
    log = Log()
    keys = ("prefill.chunked_prefill_size=100", "decode.disable_overlap_schedule=true", key)
    simulate([(0, 10, 9), (0.065, 250, 2)], *keys, colocated=True, observers=[log])
    mixed = [(event.rids, event.tokens) for _, _, event in log.of(Launched, kind="mixed")]
    assert mixed == [([0, 1], 100), ([0, 1], 100), ([0, 1], 53)]


def test_mixing_shortens_the_longest_gaps_between_tokens():
    workload = {"input_tokens": 6000, "output_tokens": 20, "requests": 8, "rate_per_s": 5}
    keys = {"model": "llama-3.1-8b", "colocated": True, "workload": workload}
    apart, mixed = (
        pdsim.run(keys, ["prefill.chunked_prefill_size=512", f"prefill.enable_mixed_chunk={each}"])
        for each in ("false", "true")
    )
    assert apart.result.verdict == mixed.result.verdict == "ok"
    assert mixed.result.p99_itl_ms < apart.result.p99_itl_ms / 5


def test_only_a_colocated_rank_mixes():
    with pytest.raises(pdsim.InputError, match="enable_mixed_chunk: needs colocated"):
        pdsim.load("toy", ["prefill.enable_mixed_chunk=true"])


def test_admission_leaves_running_requests_a_share_of_their_output():
    def waits(pool_tokens):
        script = [(0, 100, 101), (0.01, 100, 10)]
        keys = (f"decode.max_total_tokens={pool_tokens}", "decode.disable_overlap_schedule=true")
        first, second = simulate(script, *keys, colocated=True).requests
        return second.first_token_ns > first.last_token_ns

    # The first holds 100 and is left 0.7 of 100; the second needs 110.
    assert waits(279) and not waits(280)


def test_the_router_sends_a_prefix_where_it_is_cached():
    script = [
        {"at_s": index, "input_tokens": 100, "output_tokens": 2, "prefix_tokens": 90}
        for index in range(4)
    ]
    keys = ("decode.replicas=4", "router.policy=cache_aware")
    assert simulate(script, *keys, colocated=True).result.total_cached_tokens == 3 * 90


def test_the_judge_sees_a_running_prompt_overwritten(monkeypatch):
    extend = ColocatedBatcher.extend

    def into_the_first_pages(self, req, budget_tokens):
        return replace(extend(self, req, budget_tokens), pages=((0, 50),))

    monkeypatch.setattr(ColocatedBatcher, "extend", into_the_first_pages)
    run = simulate([(0, 50, 40), (0.2, 50, 1)], colocated=True, model="llama-3.1-8b")
    assert (run.result.verdict, run.result.finding.requests) == ("corruption", [0, 1])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prefill.tp_size=2", "whose replicas take decode.tp_size"),
        ("scheduler=sglang-0.5.3", "does not go with colocated"),
        ("faults=[{kind: fail_write}]", "moves no KV"),
        ("faults=[{kind: lose_leg, request: 0, role: prefill}]", "has no prefill side"),
        ("model=llama-3.1-70b", "decode.tp_size: the weights"),
    ],
)
def test_keys_that_cannot_apply_are_refused(override, message):
    with pytest.raises(pdsim.InputError, match=message):
        pdsim.load({"colocated": True}, [override])


def test_a_search_finds_nothing(tmp_path):
    result = pdsim.fuzz("colocated-features", examples=200, out=tmp_path)
    assert result.verdict == "ok" and "decode.retracted" in result.reached


def test_a_search_finds_an_aborted_chunk_that_goes_on(tmp_path, monkeypatch):
    monkeypatch.delattr(ColocatedScheduler, "retire")
    assert pdsim.fuzz("colocated-features", examples=2000, out=tmp_path).finding
