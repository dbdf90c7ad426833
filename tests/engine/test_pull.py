"""Pull transfers: the same tokens as push, and each gap of vLLM's protocol closed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdsim
from pdsim.core.errors import InputError
from pdsim.core.events import Moved, Reached, ReadStarted, TimedOut
from pdsim.core.pages import page_count
from tests.engine.test_equivalence import SEEDED, assert_same_as_literal, scenarios
from tests.support import Log, simulate, with_patch

FEW = settings(SEEDED, max_examples=15)
ONE = [(0, 12, 4)]
DP = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
POLICIES = ("fail", "recompute")
# The second takes the pages of the first as soon as they are free.
REUSED = {"script": [(0, 12, 4), (0.1, 13, 4)], "prefill": {"max_total_tokens": 16}}


def pull(script=ONE, policy="fail", **keys):
    log, transfer = Log(), {"mode": "pull", "lease_s": 1.2, "kv_load_failure_policy": policy}
    return simulate(script, transfer=transfer, observers=[log], **keys), log


def outcomes(run):
    assert run.result.finding is None
    return [record.outcome for record in run.requests]


def freed_s(log, side="prefill"):
    return log.of(Moved, rid=0, queue=f"{side}.done")[0][0] / 1e9


def on_read(**fault):
    return {"when": {"point": "decode.read", "request": 0}, **fault}


@FEW
@given(scenarios())
def test_tokens_are_those_of_push(keys):
    pushed, pulled = (pdsim.run(keys | {"transfer": {"mode": mode}}) for mode in ("push", "pull"))
    assert set(outcomes(pulled)) == {"completed"}
    assert pulled.result.tokens_digest == pushed.result.tokens_digest


@pytest.mark.slow
@FEW
@given(scenarios(), st.sampled_from(["toy", "llama-3.1-8b"]), st.sampled_from(POLICIES))
def test_skipping_agrees_with_literal_stepping(keys, model, policy):
    transfer = {"mode": "pull", "lease_s": 0.06, "kv_load_failure_policy": policy}
    faults = [{"kind": "fail_write", "request": 2}] * (policy == "recompute")
    assert_same_as_literal(keys | {"model": model, "transfer": transfer, "faults": faults})


def test_a_slice_of_a_tp_group_stands_for_all_of_it(monkeypatch):
    keys = {"transfer": {"mode": "pull"}, "prefill": {"tp_size": 2}, "decode": {"tp_size": 4}}
    keys["workload"] = {"requests": 5, "output_tokens": 8}
    sliced = pdsim.run(keys)
    monkeypatch.setattr("pdsim.sim.run.slice_of", lambda deployment: deployment)
    whole = pdsim.run(keys)
    assert sliced.requests == whole.requests and sliced.result.events < whole.result.events


def test_the_path_to_the_first_token_is_prefill_and_then_the_read():
    run, _ = pull(faults=[{"kind": "delay_write", "by_ms": 30}])
    steps = run.result.ttft_breakdown_ms
    assert [name for name, ms in steps.items() if ms > 1] == [
        "prefill_forward",
        "decode_transferred",
    ]
    assert run.result.stages["prefill_transfer_kv_cache"].mean_ms == pytest.approx(30, abs=1)


def test_heartbeats_keep_a_lease_for_as_long_as_decode_has_no_room():
    run, log = pull([(0, 4, 400), (0.1, 8, 2)], decode={"max_total_tokens": 520})
    assert outcomes(run) == ["completed"] * 2
    assert run.requests[1].ttft_ms > 3000 and not log.of(TimedOut)


def test_heartbeats_that_waited_for_a_paused_prefill_count():
    faults = [
        {"kind": "delay_write", "by_ms": 4000},
        on_read(kind="pause", role="prefill", for_ms=3000),
    ]
    run, log = pull(faults=faults)
    assert outcomes(run) == ["completed"] and not log.of(TimedOut)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "faults",
    [
        [{"kind": "delay_leg", "request": 0, "role": "decode", "by_ms": 2000}],
        [
            {"kind": "delay_write", "request": 0, "by_ms": 2000},
            {"kind": "delay_message", "message": "heartbeat", "by_ms": 1500},
        ],
        [
            {"kind": "delay_write", "request": 0, "by_ms": 500},
            on_read(kind="clock_skew", role="prefill", by_ms=5000),
        ],
    ],
    ids=["late leg", "late heartbeats", "skewed clock"],
)
def test_pages_that_were_given_away_are_never_served(faults, policy):
    run, log = pull(policy=policy, faults=faults, **REUSED)
    assert outcomes(run) == ["failed" if policy == "fail" else "completed", "completed"]
    assert log.of(TimedOut, timer="lease") and log.of(Reached, point="lease_found_gone")


def test_without_the_wipe_those_pages_are_served_and_the_judge_says_so(tmp_path):
    source = """
    class Holder(KVHolder):
        def wipe(self, hold):
            pass

    class Memory(KVMemory):
        def take_slot(self, req):
            req.slot, spare = self.slots.take(req.rid), self.slots.take(req.rid)
            if req.rid:
                req.slot, spare = spare, req.slot
            self.slots.give(req.rid, spare)
    """
    late = [{"kind": "delay_leg", "request": 0, "role": "decode", "by_ms": 2000}]
    run, _ = pull(faults=late, patches=with_patch(tmp_path, source), **REUSED)
    assert run.result.finding.mechanism.startswith("decode reads KV of other tokens")


@pytest.mark.parametrize(
    "keys",
    [
        {"decode": {"max_total_tokens": 8}},
        {"faults": [{"kind": "refuse_leg", "request": 0, "role": "decode"}]},
        {"faults": [{"kind": "fail_write"}]},
        {"faults": [{"kind": "fail_write", "part": "metadata"}]},
        {"faults": [{"kind": "delay_write", "by_ms": 900}, on_read(kind="abort", request=0)]},
        {"faults": [{"kind": "delay_write", "by_ms": 900}, on_read(kind="crash", role="decode")]},
    ],
    ids=["rejected", "refused", "failed read", "failed slot", "abort", "crash"],
)
def test_a_lease_that_nobody_will_use_ends_at_once(keys):
    run, log = pull(**keys)
    assert outcomes(run) != ["completed"]
    assert freed_s(log) < 0.06


def test_a_lost_notification_holds_pages_for_the_lease_and_fails_nothing():
    run, log = pull(faults=[{"kind": "lose_message", "message": "notification"}])
    assert outcomes(run) == ["completed"]
    assert freed_s(log) == pytest.approx(1.25, abs=0.01)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_read_that_does_not_end_fails_and_keeps_only_decodes_pages(policy):
    faults = [{"kind": "delay_write", "by_ms": 9000}]
    run, log = pull(policy=policy, faults=faults, timeouts={"waiting_s": 2})
    assert outcomes(run) == ["failed"]
    assert freed_s(log) < 2.1 and freed_s(log, "decode") > 9


@pytest.mark.parametrize("decode", [{}, {"tp_size": 2}, DP, {"disable_overlap_schedule": True}])
def test_decode_recomputes_in_chunks_beside_running_requests(decode):
    keys = {"script": [(0, 4, 30), (0, 5, 30), (0.1, 21, 6)], "decode": decode}
    keys["prefill"] = {"chunked_prefill_size": 8}
    faults = [
        {"kind": "timeout_write", "request": 2, "by_ms": 40},
        {"kind": "delay_write", "request": 2, "by_ms": 5},
    ]
    run, log = pull(policy="recompute", faults=faults, timeouts={"late_write_s": 0.05}, **keys)
    assert outcomes(run) == ["completed"] * 3
    assert log.of(Reached, point="lease_lost_and_recomputed")
    assert run.result.tokens_digest == simulate(**keys).result.tokens_digest


def test_decode_recomputes_when_prefill_has_died():
    crash = {"kind": "crash", "role": "prefill", "when": {"point": "decode.prealloc"}}
    assert outcomes(pull(policy="recompute", faults=[crash])[0]) == ["completed"]


@pytest.mark.parametrize(("held_pages", "pages_read"), [(0, [3]), (2, [1]), (3, [])])
def test_what_decode_has_cached_is_not_read(tmp_path, held_pages, pages_read):
    source = f"""
    class Memory(KVMemory):
        def placement(self, req):
            from pdsim.core.placement import Placement

            return Placement(held_pages={held_pages})
    """
    run, log = pull([(0, 12, 1)], page_size=4, patches=with_patch(tmp_path, source))
    assert outcomes(run) == ["completed"] and freed_s(log) < 0.06
    assert [page_count(event.runs) for _, _, event in log.of(ReadStarted, part="kv")] == pages_read


@pytest.mark.parametrize(
    ("keys", "other"),
    [({"colocated": True}, "colocated"), ({"scheduler": "sglang-0.5.3"}, "scheduler")],
)
def test_what_cannot_pull_is_refused_by_both_keys(keys, other):
    with pytest.raises(InputError, match=rf"transfer\.mode.*{other}"):
        pull(**keys)
