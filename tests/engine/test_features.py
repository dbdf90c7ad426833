"""No feature changes a token, a shortcut changes no time under one, and each does its job."""

import pytest

import pdsim
from pdsim.core.errors import InputError
from pdsim.core.events import Launched, WriteStarted
from pdsim.core.pages import page_count
from pdsim.core.request import sample_rid
from pdsim.scenario.features import RARE_STATES
from pdsim.scenario.resolve import resolve
from pdsim.scenario.toy import Oracle
from pdsim.workloads import open_workload
from tests.engine.features import FEATURES, busy
from tests.engine.test_equivalence import assert_same_as_literal
from tests.support import Log, simulate, with_patch

DP = ["decode.tp_size=2", "decode.dp_size=2", "decode.enable_dp_attention=true"]
LAYOUTS = {
    "tp1": [],
    "tp2to1": ["prefill.tp_size=2", "decode.disable_overlap_schedule=true"],
    "pp2": ["prefill.pp_size=2", "decode.tp_size=2"],
    "dp2": DP,
}
HOST = {"enable_hierarchical_cache": True, "max_total_tokens": 40}


def sharing(at_s, prefix, **keys):
    lengths = {"input_tokens": 33, "prefix_tokens": 32, "output_tokens": 2}
    return {"at_s": at_s, "prefix": prefix, **lengths, **keys}


def cached(run):
    assert run.result.finding is None
    return [record.cached_tokens for record in run.requests]


@pytest.mark.parametrize(
    ("feature", "layout"),
    [
        (feature, layout)
        for feature in FEATURES
        for layout in LAYOUTS
        if layout in ("tp1", "dp2") or "mixed" not in feature
    ],
)
def test_tokens_equal_a_plain_computation(feature, layout):
    scenario = busy(feature, *LAYOUTS[layout])
    run, oracle = pdsim.run(scenario), Oracle(resolve(scenario).model)
    assert (run.result.finding, run.result.completed) == (None, 12)
    for arrival, record in zip(open_workload(scenario).arrivals(), run.requests, strict=True):
        assert record.tokens == oracle.tokens(arrival.request, sample_rid(record.id, 0), 30)


@pytest.mark.parametrize("model", [None, "llama-3.1-8b", "gpt-oss-120b"])
@pytest.mark.parametrize("feature", FEATURES)
def test_skipping_agrees_with_literal_stepping(feature, model):
    """At TP 2, one slice stands for a real model's group."""
    real = [f"model={model}", "decode.tp_size=2", *["prefill.tp_size=2"] * ("mixed" not in feature)]
    scenario = busy(feature, "timing=null", *(real if model else []))
    fast, literal = (pdsim.run(scenario, literal=each) for each in (False, True))
    assert fast.result.verdict == literal.result.verdict == "ok"
    assert fast.requests == literal.requests


@pytest.mark.slow
def test_a_search_reaches_the_rare_states_of_every_feature_and_finds_nothing(tmp_path):
    result = pdsim.fuzz("all-features", examples=1200, seed=0, out=tmp_path)
    assert result.verdict == "ok"
    for states in RARE_STATES.values():
        assert not result.reached.keys().isdisjoint(states), states


def test_speculation_takes_fewer_steps_by_the_accepted_length():
    def steps(**keys):
        result = simulate([(0, 8, 600)], observers=[log := Log()], **keys).result
        return len(log.of(Launched, kind="decode")), result

    (plain, without), (fewer, result) = steps(), steps(speculative={"accept_length": 2.5})
    assert result.tokens_digest == without.tokens_digest
    assert result.features["accept_length"] == pytest.approx(2.5, rel=0.1)
    assert result.mean_tpot_ms == pytest.approx(without.mean_tpot_ms / 2.5, rel=0.1)
    assert fewer == pytest.approx(600 / 2.5, rel=0.1) and plain


def test_only_the_pages_that_decode_lacks_travel():
    script, log = [sharing(0, 0), sharing(1, 0)], Log()
    result = simulate(script, decode={"enable_radix_cache": True}, observers=[log]).result
    writes = [log.of(WriteStarted, rid=rid, part="kv") for rid in (0, 1)]
    assert [sum(page_count(each[2].runs) for each in own) for own in writes] == [33, 1]
    assert result.features["decode_cached_tokens"] == 32


def test_the_host_tier_serves_what_the_device_has_evicted():
    script = [sharing(0, 0), sharing(1, 1), sharing(2, 0)]
    assert cached(simulate(script, prefill={"max_total_tokens": 40}))[2] < 32
    assert cached(simulate(script, prefill=HOST))[2] == 32
    assert cached(simulate(script, prefill=HOST | {"hicache_ratio": 1}))[2] < 32


def test_adapters_share_no_prefix():
    script = [sharing(at_s, 0, adapter=adapter) for at_s, adapter in enumerate((1, 2, 1))]
    assert cached(simulate(script, lora={})) == [0, 0, 32]


def test_a_batch_has_no_more_adapters_than_the_slots_that_are_not_pinned():
    script, log = [sharing(0, rid, adapter=2 + rid) for rid in range(4)], Log()
    run = simulate(script, lora={"max_loras_per_batch": 3, "pinned": 1}, observers=[log])
    assert run.result.completed == 4
    assert max(len(event.rids) for _, _, event in log.of(Launched)) == 2


def test_the_last_adapter_slot_goes_to_the_more_urgent_request():
    script = [sharing(0, 0, adapter=1, samples=2), sharing(0, 1, priority=2)]
    keys = {"lora": {"max_loras_per_batch": 1}, "priority": {}, "colocated": True}
    run = simulate(script, decode={"max_running_requests": 1}, **keys)
    assert run.result.finding is None
    assert min(run.requests, key=lambda record: record.first_token_ns).id == 1


@pytest.mark.parametrize("model", ["toy-swa", "toy-hybrid"])
def test_a_hybrid_model_starts_only_from_a_checkpoint(model):
    """The second prompt leaves one where it parts from the first."""
    script = [sharing(at_s, 0, input_tokens=40) for at_s in range(3)]
    assert cached(simulate(script, model=model)) == [0, 0, 32]
    assert cached(simulate(script)) == [0, 32, 32]


@pytest.mark.parametrize(("threshold", "preemptions"), [(0, 1), (1, 0)])
def test_an_urgent_request_preempts_past_the_threshold(threshold, preemptions):
    long = {"input_tokens": 20, "output_tokens": 40}
    run = simulate(
        [long, long | {"at_s": 0.2, "priority": 1}],
        priority={"preemption_threshold": threshold},
        decode={"max_total_tokens": 64, "num_reserved_decode_tokens": 20},
    )
    assert (run.result.completed, run.result.features["preemptions"]) == (2, preemptions)
    assert (run.requests[1].ttft_ms < 150) == bool(preemptions)


def test_a_patch_of_by_urgency_orders_the_long_queues(tmp_path):
    script = [{"input_tokens": 8, "output_tokens": 2, "priority": n % 3} for n in range(9)]

    def order(key=None):
        source = (
            f"class P(Priorities):\n def by_urgency(self, reqs): return sorted(reqs, key={key})"
        )
        patches = with_patch(tmp_path, source) if key else []
        keys = {"decode": {"max_total_tokens": 10, "num_reserved_decode_tokens": 0}}
        run = simulate(script, priority={}, patches=patches, **keys)
        return [each.id for each in sorted(run.requests, key=lambda each: each.first_token_ns)]

    assert order() == order("lambda req: -req.request.priority") == [2, 5, 8, 1, 4, 7, 0, 3, 6]
    assert order("lambda req: req.request.priority") == [0, 3, 6, 1, 4, 7, 2, 5, 8]


@pytest.mark.parametrize("pp_size", [1, 2])
def test_short_ballots_agree_with_literal_stepping(pp_size):
    prefill = {"pp_size": pp_size, "max_running_requests": 40}
    workload = {"script": [{"input_tokens": 4, "output_tokens": 1}] * 400}
    assert_same_as_literal({"transfer": {"mode": "pull"}, "prefill": prefill, "workload": workload})


def test_an_overloaded_prefill_under_pull_does_not_poll_its_whole_queue():
    def events_each(requests):
        keys = {"transfer": {"mode": "pull"}, "prefill": {"max_running_requests": 1}}
        result = simulate([(0, 4, 1)] * requests, **keys).result
        assert result.completed == requests
        return result.events / requests

    assert events_each(400) < 1.5 * events_each(100)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("speculative={}", "scheduler=sglang-0.5.23"),
        ("decode.enable_radix_cache=true", "colocated=true"),
        ("prefill.enable_hierarchical_cache=true", "prefill.disable_radix_cache=true"),
        ("lora.pinned=2", "lora.max_loras_per_batch=2"),
        ("speculative.accept_length=3", "speculative.num_draft_tokens=2"),
    ],
)
def test_a_clash_is_refused_with_both_keys(one, other):
    with pytest.raises(InputError) as refusal:
        pdsim.run({"model": "toy"}, [one, other])
    for override in one, other:
        assert override.partition("=")[0].rpartition(".")[2] in str(refusal.value)
