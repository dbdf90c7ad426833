"""The simulator against answers that are known without it."""

from random import Random

import pytest

from pdsim.core import events
from tests.support import Log, simulate


@pytest.mark.parametrize("overlap", [True, False])
def test_ttft_follows_the_single_server_queue(overlap):
    random, arrivals_s = Random(1), [0.0]
    for _ in range(199):
        arrivals_s.append(round(arrivals_s[-1] + random.expovariate(17), 6))
    run = simulate(
        [(at_s, 64, 1) for at_s in arrivals_s],
        prefill={"chunked_prefill_size": 64, "disable_overlap_schedule": not overlap},
        link={"latency_us": 0.001, "bandwidth_gb_per_s": 1e6},
    )
    free_s, longest_wait_s = 0.0, 0.0
    for at_s, record in zip(arrivals_s, run.requests, strict=True):
        longest_wait_s = max(longest_wait_s, free_s - at_s)
        free_s = max(free_s, at_s) + 0.05
        # Each batch of a busy period adds at most a host tick of 1 us.
        assert record.first_token_ns / 1e9 == pytest.approx(free_s, abs=1e-4)
    assert longest_wait_s > 0.2


def test_a_link_offered_twice_its_capacity_delivers_its_capacity():
    request_bytes, capacity = 1000 * 131_072, 1e9  # Llama-3.1-8B keeps 128 KiB a token
    gap_s = request_bytes / capacity / 2
    run = simulate(
        [(index * gap_s, 1000, 1) for index in range(200)],
        model="llama-3.1-8b",
        timing={"prefill_ms": 1, "decode_ms": 1},
        link={"bandwidth_gb_per_s": 1},
    )
    assert run.result.completed == 200
    assert 200 * request_bytes / run.result.duration == pytest.approx(capacity, rel=0.001)


def test_two_senders_share_the_link_of_one_receiver():
    def ttfts_ms(decode_replicas):
        run = simulate(
            [(0, 1000, 1), (0, 1000, 1)],
            model="llama-3.1-8b",
            prefill={"replicas": 2},
            decode={"replicas": decode_replicas},
            link={"bandwidth_gb_per_s": 1},
        )
        return [record.first_token_ns / 1e6 for record in run.requests]

    assert ttfts_ms(2) == pytest.approx([50 + 131.072] * 2, abs=0.2)
    assert ttfts_ms(1) == pytest.approx([50 + 2 * 131.072] * 2, abs=0.2)


def test_the_worked_budget_example():
    """Of 4000 tokens, two prompts of 1000 leave 976; 500 needs 1012, and holds up the fourth."""
    log = Log()
    script = [(0, tokens, 2) for tokens in (1000, 1000, 500, 10)]
    run = simulate(script, decode={"max_total_tokens": 4000}, observers=[log])
    admitted = {e.rid: at_ns for at_ns, _, e in log.of(events.Moved, queue="decode.transfer")}
    first_end_ns = log.of(events.Moved, queue="decode.finishing")[0][0]
    assert run.result.completed == 4
    assert admitted[0] == admitted[1] < 1_000_000
    assert first_end_ns <= admitted[2] <= admitted[3]


@pytest.mark.parametrize(("pool", "at_once"), [(4035, 2), (4036, 3), (4557, 3), (4558, 4)])
def test_the_budget_is_exact(pool, at_once):
    log = Log()
    script = [(0, tokens, 2) for tokens in (1000, 1000, 500, 10)]
    simulate(script, decode={"max_total_tokens": pool}, observers=[log])
    admitted = log.of(events.Moved, queue="decode.transfer")
    assert sum(at_ns < 1_000_000 for at_ns, _, _ in admitted) == at_once


def test_latencies_under_fixed_timing():
    result = simulate([(0, 100, 11)]).result
    assert result.median_ttft_ms == pytest.approx(50, abs=0.1)
    assert result.median_tpot_ms == result.median_itl_ms == result.p99_itl_ms == 10
    assert result.median_e2e_latency_ms == pytest.approx(150, abs=0.1)
    assert result.output_throughput == pytest.approx(11 / result.duration)
    assert result.stages["prefill_forward"].median_ms == pytest.approx(50)
    assert sum(result.ttft_breakdown_ms.values()) == pytest.approx(result.mean_ttft_ms)


def test_pipeline_stages_overlap_their_chunks():
    """Four chunks through two stages of 25 ms take five turns."""
    result = simulate([(0, 64, 1)], prefill={"pp_size": 2, "chunked_prefill_size": 16}).result
    assert result.median_ttft_ms == pytest.approx(125, abs=0.2)
