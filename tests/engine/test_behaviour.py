import os
import subprocess
import sys
from pathlib import Path

import pytest

import pdsim
from pdsim.core import events
from pdsim.scenario.toy import details_of
from tests.support import Log, simulate

TRACES = Path(__file__).parents[3] / "shared" / "traces"
TIGHT = {"max_total_tokens": 30, "num_reserved_decode_tokens": 0}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"context_length": 100}, "context of 100"),
        ({"prefill": {"max_total_tokens": 100}}, "prefill's pool of 100"),
        ({"decode": {"max_total_tokens": 600}}, "decode's pool has 600"),
    ],
)
def test_a_request_that_is_too_long_is_rejected_and_the_run_goes_on(keys, reason):
    run = simulate([(0, 200, 4), (0, 20, 4)], **keys)
    assert (run.result.verdict, run.result.rejected, run.result.completed) == ("ok", 1, 1)
    assert reason in run.requests[0].reason


def test_output_ends_at_the_earlier_of_its_end_and_its_limit():
    script = [
        {"input_tokens": 5, "output_tokens": output, "max_new_tokens": limit}
        for output, limit in [(3, 9), (9, 3), (1, 9), (9, 1)]
    ]
    assert [record.output_tokens for record in simulate(script).requests] == [3, 3, 1, 1]


def test_chunks_are_sent_in_whole_pages_and_the_last_with_its_partial_page():
    log = Log()
    simulate([(0, 22, 1)], page_size=4, prefill={"chunked_prefill_size": 8}, observers=[log])
    assert [e.tokens for _, _, e in log.of(events.Launched, kind="prefill")] == [8, 8, 6]
    sent = [e.runs for _, _, e in log.of(events.WriteStarted, part="kv")]
    assert sent == [((0, 2),), ((2, 2),), ((4, 2),)]


def test_a_cached_prefix_is_reused_in_whole_pages_and_still_sent():
    log = Log()
    script = [
        {"at_s": at_s, "input_tokens": 20, "output_tokens": 2, "prefix_tokens": shared}
        for at_s, shared in [(0, 20), (1, 14), (2, 20)]
    ]
    run = simulate(script, page_size=4, observers=[log])
    assert [record.cached_tokens for record in run.requests] == [0, 12, 16]
    assert [e.runs for _, _, e in log.of(events.WriteStarted, part="kv")] == [((0, 5),)] * 3
    off = simulate(script, page_size=4, prefill={"disable_radix_cache": True})
    assert off.result.total_cached_tokens == 0
    assert off.result.tokens_digest == run.result.tokens_digest


def test_the_least_recently_used_prefix_is_evicted():
    script = [
        {"at_s": at_s, "input_tokens": 10, "output_tokens": 1, "prefix": name, "prefix_tokens": 10}
        for at_s, name in enumerate([0, 1, 0, 2, 0, 1])
    ]
    run = simulate(script, prefill={"max_total_tokens": 24})
    assert [record.cached_tokens for record in run.requests] == [0, 0, 9, 0, 9, 0]


def test_retraction_takes_the_fewest_tokens_and_then_the_longest_prompt():
    run = simulate([(0, 4, 14), (0, 6, 14)], decode=TIGHT)
    assert [record.retractions for record in run.requests] == [0, 1]
    late = simulate(
        [(0, 6, 14), (0.001, 4, 14)], decode=TIGHT, timing={"prefill_ms": 5, "decode_ms": 10}
    )
    assert [record.retractions for record in late.requests] == [0, 1]
    assert run.result.tokens_digest == simulate([(0, 4, 14), (0, 6, 14)]).result.tokens_digest


def test_every_field_of_the_metadata_reaches_the_client():
    log = Log()
    simulate([(0, 9, 2)], prefill={"pp_size": 2, "tp_size": 2}, observers=[log])
    [(_, _, first)] = log.of(events.FirstToken)
    assert first.details == details_of(first.token)


@pytest.mark.parametrize(
    ("model", "prefill_tp", "decode_tp", "writers"),
    [("toy-mha", 4, 1, 4), ("toy-gqa", 4, 1, 2), ("toy-mla", 4, 1, 1), ("toy-mla", 1, 4, 4)],
)
def test_a_replicated_head_is_sent_once_to_each_rank(model, prefill_tp, decode_tp, writers):
    log = Log()
    sides = {"prefill": {"tp_size": prefill_tp}, "decode": {"tp_size": decode_tp}}
    assert simulate([(0, 9, 2)], model=model, **sides, observers=[log]).result.completed == 1
    assert len(log.of(events.WriteStarted, part="kv")) == writers
    assert len(log.of(events.WriteStarted, part="metadata")) == decode_tp


def test_an_attention_group_without_work_runs_idle_batches():
    log = Log()
    decode = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
    simulate([(0, 9, 3)], decode=decode, literal=False, observers=[log])
    assert len(log.of(events.Launched, kind="idle")) == len(log.of(events.Launched, kind="decode"))
    assert log.of(events.Launched, kind="idle")


def test_samples_run_apart_and_count_as_one_request():
    run = simulate([{"input_tokens": 9, "output_tokens": 3, "samples": 3}])
    assert (run.result.submitted, run.result.total_output_tokens) == (1, 9)
    assert len({tuple(record.tokens) for record in run.requests}) == 3


def test_a_rejected_first_token_fails_its_request_alone():
    rejected = {"input_tokens": 9, "output_tokens": 3, "reject_first_token": True}
    run = simulate([rejected, (0, 9, 3)])
    assert run.result.verdict == "ok"
    assert [record.outcome for record in run.requests] == ["failed", "completed"]


def replicas_under(policy, script):
    run = simulate(script, prefill={"replicas": 3}, router={"policy": policy})
    return [record.prefill_replica for record in run.requests]


def test_router_policies():
    burst = [(0, 8, 1)] * 60
    assert replicas_under("round_robin", burst) == [0, 1, 2] * 20
    randomly, by_two = replicas_under("random", burst), replicas_under("power_of_two", burst)
    assert randomly != [0, 1, 2] * 20 and set(randomly) == {0, 1, 2}
    assert all(19 <= by_two.count(replica) <= 21 for replica in range(3))
    names = [0, 1, 1, 0, 2, 2, 1, 0]
    chats = [
        {"at_s": at_s, "input_tokens": 20, "output_tokens": 1, "prefix": name, "prefix_tokens": 16}
        for at_s, name in enumerate(names)
    ]
    homes = dict(zip(names, chosen := replicas_under("cache_aware", chats), strict=True))
    assert chosen == [homes[name] for name in names] and len(set(chosen)) > 1


def test_the_digest_is_the_same_under_any_hash_seed():
    code = (
        "import pdsim; print(pdsim.run('toy', ['prefill.replicas=2', 'router.policy=random',"
        "'faults=[{kind: crash, role: prefill, at_s: 0.1, restart_after_ms: 50}]']).result.digest)"
    )
    digests = {
        subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        ).stdout
        for seed in ("1", "2")
    }
    assert len(digests) == 1
    assert simulate([(0, 9, 3)]).result.digest != simulate([(0, 9, 4)]).result.digest


@pytest.mark.slow
@pytest.mark.skipif(not TRACES.exists(), reason="the public traces are not beside the checkout")
@pytest.mark.parametrize(
    ("trace", "totals"),
    [
        ("mooncake_conversation.jsonl", (12_031, 144_793_823, 4_122_048)),
        ("azure_2023_conversation.csv", (19_366, 22_361_870, 4_088_665)),
    ],
)
def test_a_public_trace_completes_with_its_published_totals(trace, totals):
    sides = {"page_size": 64, "prefill": {"replicas": 4}, "decode": {"replicas": 4}}
    result = pdsim.run(sides, trace=TRACES / trace).result
    assert result.verdict == "ok"
    assert (result.completed, result.total_input_tokens, result.total_output_tokens) == totals
