import heapq
import statistics
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdsim.scenario.load import load_scenario
from pdsim.workloads import PrefixIndex, open_workload

SECOND = 10**9


def play(workload, service_ns=lambda request: SECOND, seed=0):
    """Every arrival by id, against a server that takes `service_ns` for each request."""
    opened = open_workload(load_scenario({"workload": workload, "seed": seed}))
    pending = [(arrival.at_ns, arrival.request.id, arrival) for arrival in opened.arrivals()]
    assert [at_ns for at_ns, *_ in pending] == sorted(at_ns for at_ns, *_ in pending)
    ends = [(at_ns + service_ns(arrival.request), id, arrival) for at_ns, id, arrival in pending]
    heapq.heapify(ends)
    seen = {}
    while ends:
        now_ns, id, seen[id] = heapq.heappop(ends)
        for arrival in opened.follow_ups(id, now_ns):
            assert arrival.at_ns >= now_ns
            end_ns = arrival.at_ns + service_ns(arrival.request)
            heapq.heappush(ends, (end_ns, arrival.request.id, arrival))
    assert sorted(seen) == list(range(opened.total))
    return [seen[id] for id in sorted(seen)]


def streams(spans):
    """The stream of each position."""
    starts = [0, *(end for _, end in spans)]
    assert starts == sorted(set(starts))
    return [s for (s, end), start in zip(spans, starts, strict=False) for _ in range(start, end)]


def shared_tokens(one, other):
    same = [a == b for a, b in zip(streams(one), streams(other), strict=False)]
    assert same == sorted(same, reverse=True), "prompts that have parted may not meet again"
    return sum(same)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (100, 0.1)])
def test_gaps_have_the_rate_and_the_burstiness(burstiness, variation):
    arrivals = play({"requests": 5000, "rate_per_s": 20, "burstiness": burstiness})
    gaps = [(b.at_ns - a.at_ns) / SECOND for a, b in pairwise(arrivals)]
    assert arrivals[0].at_ns == 0
    assert statistics.fmean(gaps) == pytest.approx(0.05, rel=0.08)
    assert statistics.pstdev(gaps) / 0.05 == pytest.approx(variation, rel=0.1)


@pytest.mark.parametrize(
    ("distribution", "mean", "std"),
    [
        ({"distribution": "uniform", "min": 1, "max": 3}, 2, (2 / 3) ** 0.5),
        ({"distribution": "normal", "mean": 500, "std": 50}, 500, 50),
        ({"distribution": "lognormal", "mean": 500, "std": 250}, 500, 250),
        ({"distribution": "exponential", "mean": 500}, 500, 500),
        ({"distribution": "exponential", "mean": 500, "min": 7, "max": 7}, 7, 0),
        ({"distribution": "choice", "values": [10, 20], "weights": [4, 1]}, 12, 4),
    ],
)
def test_lengths_follow_their_distribution(distribution, mean, std):
    arrivals = play({"requests": 3000, "input_tokens": distribution})
    lengths = [arrival.request.input_tokens for arrival in arrivals]
    assert statistics.fmean(lengths) == pytest.approx(mean, rel=0.06)
    assert statistics.pstdev(lengths) == pytest.approx(std, rel=0.08)


VARIED = {
    "requests": 60,
    "turns": {"distribution": "uniform", "min": 1, "max": 4},
    "input_tokens": {"distribution": "uniform", "max": 99},
    "output_tokens": {"distribution": "uniform", "max": 99},
}


def test_requests_follow_the_seed_but_not_the_rate_or_the_order_of_answers():
    def requests(*arguments, **keywords):
        return [arrival.request for arrival in play(*arguments, **keywords)]

    expected = requests(VARIED)
    assert requests(VARIED, seed=1) != expected
    assert requests(VARIED | {"rate_per_s": 1}) == expected
    assert requests(VARIED | {"max_concurrency": 5}, lambda r: r.output_tokens) == expected


def test_a_closed_loop_sends_when_a_client_is_free():
    arrivals = play({"requests": 7, "max_concurrency": 3, "pause_s": 0.5})
    assert [arrival.at_ns / SECOND for arrival in arrivals] == [0, 0, 0, 1.5, 1.5, 1.5, 3]


def test_a_cap_never_brings_a_scheduled_request_forward():
    keys = {"requests": 30, "rate_per_s": 1}
    free, capped = play(keys), play(keys | {"max_concurrency": 1})
    for scheduled, before, sent in zip(free[1:], capped, capped[1:], strict=False):
        assert sent.at_ns == max(scheduled.at_ns, before.at_ns + SECOND)


def test_a_conversation_grows_across_its_pauses():
    lengths = {"input_tokens": 100, "output_tokens": 10, "turn_input_tokens": 5}
    arrivals = play({"requests": 5, "turns": 3, "pause_s": 2, "prefix_tokens": 30} | lengths)
    assert [arrival.request.input_tokens for arrival in arrivals] == [100, 115, 130, 100, 115]
    assert [arrival.at_ns for arrival in arrivals[:3]] == [0, 3 * SECOND, 6 * SECOND]
    spans = [arrival.request.spans for arrival in arrivals]
    assert [shared_tokens(spans[2], other) for other in spans] == [100, 115, 130, 30, 30]


def test_a_script_keeps_its_ids_and_shares_what_it_says():
    script = [
        {"at_s": 2, "input_tokens": 9, "prefix_tokens": 4},
        {"at_s": 1, "input_tokens": 3, "prefix_tokens": 4, "max_new_tokens": 999},
        {"input_tokens": 9, "prefix_tokens": 4, "prefix": 1},
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 8, 9]},
    ]
    requests = [arrival.request for arrival in play({"script": script})]
    assert [request.input_tokens for request in requests] == [9, 3, 9, 3, 4]
    assert (requests[1].output_tokens, requests[1].max_new_tokens) == (256, 999)
    shared = {(a.id, b.id): shared_tokens(a.spans, b.spans) for a, b in combinations(requests, 2)}
    assert {pair: tokens for pair, tokens in shared.items() if tokens} == {(0, 1): 3, (3, 4): 2}


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.integers(1, 3),
    st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=5), st.integers(1, 16)), max_size=8),
)
def test_the_index_shares_exactly_the_equal_leading_blocks(size, prompts):
    index = PrefixIndex(size)
    indexed = [(blocks, tokens, index.spans(blocks, tokens)) for blocks, tokens in prompts]
    assert all(spans[-1][1] == tokens for _, tokens, spans in indexed)
    for (a, a_tokens, a_spans), (b, b_tokens, b_spans) in combinations(indexed, 2):
        equal = sum(a[: n + 1] == b[: n + 1] for n in range(min(len(a), len(b))))
        assert shared_tokens(a_spans, b_spans) == min(equal * size, a_tokens, b_tokens)


def test_a_long_conversation_keeps_few_spans():
    index = PrefixIndex(16)
    for turn in range(1, 50):
        assert len(index.spans([*range(turn), f"partial {turn}"], 16 * turn + 5)) == 2
