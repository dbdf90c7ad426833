"""Disaggregation changes no token, and skipping polls and steps changes nothing at all."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pdsim
from pdsim.scenario.resolve import resolve
from pdsim.scenario.toy import Oracle
from pdsim.workloads import open_workload

SEEDED = settings(
    max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def sides(draw, stages):
    side = {
        "replicas": draw(st.sampled_from([1, 1, 2])),
        "tp_size": draw(st.sampled_from([1, 2, 4, 8])),
        "pp_size": draw(st.sampled_from(stages)),
        "disable_overlap_schedule": draw(st.booleans()),
        "max_running_requests": draw(st.sampled_from([None, None, 2])),
    }
    if side["tp_size"] > 1 and side["pp_size"] == 1 and draw(st.integers(0, 3)) == 3:
        side |= {"dp_size": 2, "enable_dp_attention": True}
    return side


@st.composite
def scenarios(draw):
    """On the cost model's own clock, whose tick is long enough to poll through literally."""
    page_size = draw(st.sampled_from([1, 2, 4, 16]))
    request = st.fixed_dictionaries(
        {
            "at_s": st.sampled_from([0, 0, 0, 0.0003, 0.003]),
            "input_tokens": st.integers(1, 24),
            "output_tokens": st.sampled_from([24, 20, 13, 2, 1]),
            "max_new_tokens": st.sampled_from([None, 12, 24]),
            "prefix_tokens": st.sampled_from([0, 5, 24]),
            "samples": st.sampled_from([1, 1, 2]),
        }
    )
    return {
        "model": draw(st.sampled_from(["toy", "toy-mha", "toy-gqa", "toy-mla"])),
        "page_size": page_size,
        "timing": None,
        "link": {"bandwidth_gb_per_s": draw(st.sampled_from([50, 0.01]))},
        "prefill": draw(sides([1, 1, 2, 3]))
        | {
            "chunked_prefill_size": page_size * draw(st.sampled_from([1000, 1, 3])),
            "max_total_tokens": draw(st.sampled_from([1024, 48])),
        },
        "decode": draw(sides([1]))
        | {
            "max_total_tokens": draw(st.sampled_from([48, 48, 64, 1024])),
            "num_reserved_decode_tokens": draw(st.sampled_from([0, 4])),
        },
        "workload": {"script": draw(st.lists(request, min_size=3, max_size=6))},
    }


def test_tokens_equal_a_plain_computation():
    retractions = []

    @SEEDED
    @given(scenarios())
    def check(keys):
        scenario = pdsim.load(keys)
        run = pdsim.run(scenario)
        assert (run.result.verdict, run.result.completed) == ("ok", run.result.submitted)
        oracle = Oracle(resolve(scenario).model)
        requests = {each.request.id: each.request for each in open_workload(scenario).arrivals()}
        for record in run.requests:
            request = requests[record.id]
            count = min(request.output_tokens, request.max_new_tokens)
            assert record.tokens == oracle.tokens(request, record.id | record.sample << 40, count)
        retractions.append(run.result.retractions)

    check()
    assert sum(map(bool, retractions)) >= 3


def assert_same_as_literal(keys):
    fast, literal = pdsim.run(keys), pdsim.run(keys, literal=True)
    assert fast.result.verdict == literal.result.verdict == "ok"
    assert fast.requests == literal.requests
    return literal.result.events - fast.result.events


def test_skipping_agrees_with_literal_stepping():
    saved = []

    @SEEDED
    @given(scenarios(), st.sampled_from(["toy", "llama-3.1-8b"]))
    def check(keys, model):
        # The toy's steps are shorter than a tick; Llama's are longer, and grow with the context.
        saved.append(assert_same_as_literal(keys | ({} if model == "toy" else {"model": model})))

    check()
    assert sum(events > 0 for events in saved) >= 20


def test_skipping_agrees_with_literal_stepping_under_load():
    lengths = {"input_tokens": 700, "output_tokens": 60, "requests": 60, "rate_per_s": 40}
    for overlap in (True, False):
        decode = {"max_total_tokens": 3000, "num_reserved_decode_tokens": 8}
        decode["disable_overlap_schedule"] = not overlap
        assert assert_same_as_literal({"workload": lengths, "decode": decode}) > 100


def test_skipping_agrees_with_literal_stepping_on_timeouts():
    keys = {
        "timeouts": {"bootstrap_s": 0.1, "waiting_s": 0.15},
        "decode": {"max_total_tokens": 4000},
        "workload": {"input_tokens": 1500, "output_tokens": 40, "requests": 12, "rate_per_s": 50},
    }
    assert_same_as_literal(keys)
    assert pdsim.run(keys).result.failed > 0


@pytest.mark.parametrize("scheduler", ["reference", "sglang-base", "sglang-0.5.3", "sglang-0.5.23"])
def test_one_slice_of_a_tp_group_stands_for_all_of_it(monkeypatch, scheduler):
    saved = []

    @SEEDED
    @given(
        scenarios(), st.sampled_from(["llama-3.1-8b", "qwen3-8b"]), st.sampled_from([2, 4, None])
    )
    def check(keys, model, tp_size):
        keys |= {"model": model, "scheduler": scheduler}
        if tp_size:  # few drawn pairs of sides have a slice
            for side in "prefill", "decode":
                keys[side]["tp_size"] = tp_size
        if scheduler != "reference":  # under which a script is never sliced
            prompts = {"distribution": "uniform", "min": 1, "max": 24}
            lengths = {"input_tokens": prompts, "output_tokens": 13}
            keys["workload"] = {"requests": 6, "rate_per_s": 500, **lengths}
        sliced = pdsim.run(keys)
        with monkeypatch.context() as patch:
            patch.setattr("pdsim.sim.run.slice_of", lambda deployment: deployment)
            whole = pdsim.run(keys)
        assert (sliced.result.verdict, sliced.requests) == (whole.result.verdict, whole.requests)
        assert sliced.result.verdict == "ok" or scheduler != "reference"
        saved.append(whole.result.events - sliced.result.events)

    check()
    assert sum(events > 0 for events in saved) >= 10
