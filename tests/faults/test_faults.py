"""Each fault has its effect, and the reference scheduler comes through it."""

import pytest

from pdsim import InputError
from pdsim.core import events
from tests.support import Log, simulate

TIMEOUTS = {"bootstrap_s": 1, "waiting_s": 2, "heartbeat_interval_s": 0.1, "http_s": 0.05}
TP2 = {"prefill": {"tp_size": 2}, "decode": {"tp_size": 2}}


def under(*faults, script=((0, 8, 4), (5, 8, 4)), **keys):
    """The second request comes after the faults, and must complete."""
    log = Log()
    run = simulate(script, faults=list(faults), timeouts=TIMEOUTS, observers=[log], **TP2 | keys)
    assert (run.result.verdict, run.result.notes) == ("ok", [])
    assert run.requests[-1].outcome == "completed"
    return run.requests[0], log


def at(point, **keys):
    return {"when": {"point": point, "request": 0}, **keys}


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(
    "point",
    [
        *(f"prefill.{queue}" for queue in ("bootstrap", "waiting", "forward", "chunk", "inflight")),
        *(
            f"decode.{queue}"
            for queue in ("prealloc", "transfer", "waiting", "running", "retracted")
        ),
    ],
)
def test_an_abort_in_any_state(point, overlap):
    side = {"tp_size": 2, "disable_overlap_schedule": not overlap}
    record, _ = under(
        at(point, kind="abort", request=0),
        script=[(0, 6, 14), (0, 4, 14), (5, 8, 4)],
        prefill=side | {"chunked_prefill_size": 5},
        decode=side | {"max_total_tokens": 30, "num_reserved_decode_tokens": 0},
    )
    assert record.outcome == "aborted"


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "delay_leg", "request": 0, "role": "prefill", "by_ms": 300},
        {"kind": "delay_leg", "request": 0, "role": "decode", "by_ms": 300},
        {"kind": "delay_message", "message": "destinations", "request": 0, "by_ms": 300},
        {"kind": "delay_message", "message": "status", "request": 0, "rank": 1, "by_ms": 300},
        {"kind": "delay_write", "request": 0, "rank": 1, "by_ms": 300},
        {"kind": "delay_write", "request": 0, "part": "metadata", "to_rank": 0, "by_ms": 300},
        at("prefill.waiting", kind="pause", role="prefill", rank=1, for_ms=300),
        {"kind": "full_socket", "role": "prefill", "rank": 0, "for_ms": 300},
    ],
    ids=lambda fault: fault["kind"],
)
def test_a_delay_holds_the_first_token_back_by_its_length(fault):
    record, _ = under(fault)
    assert record.outcome == "completed"
    assert 300 <= record.first_token_ns / 1e6 <= 351


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ([{"kind": "lose_leg", "request": 0, "role": "decode"}], "waiting for decode"),
        ([{"kind": "lose_leg", "request": 0, "role": "prefill"}], "waiting for prefill"),
        (
            [{"kind": "lose_leg", "request": 0, "role": role} for role in ("prefill", "decode")],
            "never arrived",
        ),
        ([{"kind": "fail_write", "request": 0, "rank": 1}], "fail"),
        ([{"kind": "fail_write", "request": 0, "part": "metadata"}], "fail"),
        ([at("prefill.forward", kind="crash", role="prefill", restart_after_ms=9)], "went down"),
        ([at("prefill.forward", kind="crash", role="decode", restart_after_ms=9)], "went down"),
        ([at("decode.transfer", kind="partition", role="decode", for_ms=900)], "fail|heartbeats"),
    ],
)
def test_a_request_that_a_fault_breaks_fails_with_the_reason(faults, reason):
    record, _ = under(*faults)
    assert record.outcome == "failed"
    assert any(word in record.reason for word in reason.split("|"))


def test_pages_are_quarantined_until_a_late_write_has_landed():
    late = {"kind": "delay_write", "request": 0, "rank": 1, "by_ms": 300}
    _, log = under(late, at("prefill.write", kind="abort", request=0))
    landed_ns = max(at_ns for at_ns, _, _ in log.of(events.WriteEnded, rid=0))
    freed = log.of(events.Released, owner=0, pool="pages")
    assert landed_ns > 350e6 and len(freed) == 2
    assert all(at_ns > landed_ns for at_ns, _, _ in freed)


def test_lost_heartbeats_fail_a_request_but_free_nothing():
    cut = at("prefill.forward", kind="partition", role="prefill", for_ms=1500)
    record, log = under(cut, timing={"prefill_ms": 800, "decode_ms": 10})
    assert "heartbeats" in record.reason
    assert log.of(events.Moved, rid=0, queue="decode.quarantine")[0][0] < 0.5e9
    assert log.of(events.Moved, rid=0, queue="decode.done")[0][0] > 1.5e9


def test_a_clock_that_jumps_on_one_rank_times_the_request_out_on_all():
    skew = at("prefill.forward", kind="clock_skew", role="decode", rank=1, by_ms=2500)
    record, log = under(skew, {"kind": "delay_write", "request": 0, "by_ms": 300})
    assert record.outcome == "failed"
    assert len(log.of(events.TimedOut)) == 1
    assert len(log.of(events.Moved, queue="decode.quarantine")) == 2


@pytest.mark.parametrize("start", [{"at_s": 0.01}, at("prefill.forward", after_ms=10)])
def test_a_parked_rank_sees_its_clock_jump_at_once(start):
    _, log = under({"kind": "clock_skew", "role": "decode", "by_ms": 2500} | start)
    assert log.of(events.TimedOut)[0][0] == pytest.approx(10e6, abs=0.1e6)


def test_an_idle_rank_records_a_jump_when_it_happens():
    """Recorded at the next request instead, it would excuse that request's failure."""
    _, log = under({"kind": "clock_skew", "role": "decode", "rank": 0, "by_ms": 9, "at_s": 3})
    assert [round(at_ns / 1e6) for at_ns, _, _ in log.of(events.FaultStarted)] == [3000]


def test_a_slow_rank_slows_its_group():
    record, _ = under({"kind": "slow", "role": "decode", "rank": 1, "by_ms": 40, "for_ms": 2000})
    assert (record.last_token_ns - record.first_token_ns) / 3 >= 40e6


def test_a_failed_lookup_is_tried_again():
    record, log = under({"kind": "fail_lookup", "times": 3, "rank": 0})
    assert record.outcome == "completed"
    assert len(log.of(events.Reached, point="lookup_failed")) == 3


def test_a_pipeline_works_with_blocking_sends():
    for stages in (2, 3):
        record, _ = under({"kind": "blocking_sends"}, prefill={"pp_size": stages})
        assert record.outcome == "completed"


def test_a_flush_is_refused_while_busy_and_empties_the_cache_when_idle():
    alike = [{"at_s": at_s, "input_tokens": 8, "prefix_tokens": 8} for at_s in (0, 5)]
    for flush, is_done in [(at("prefill.forward"), False), ({"at_s": 4}, True)]:
        _, log = under(flush | {"kind": "flush_cache", "role": "prefill"}, script=alike)
        assert [event.ok for _, _, event in log.of(events.ControlAnswered)] == [is_done]
        assert log.of(events.FirstToken, rid=1)[0][2].cached_tokens == (0 if is_done else 7)


def test_every_attention_group_joins_a_health_check():
    decode = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
    pause = {"kind": "pause", "role": "decode", "rank": 3, "at_s": 1, "for_ms": 500}
    _, log = under(pause, {"kind": "health_check", "role": "decode", "at_s": 1.1}, decode=decode)
    assert log.of(events.ControlAnswered, ok=True)[0][0] >= 1.5e9


def test_a_fault_that_never_starts_is_noted_and_a_misspelt_point_refused():
    never = at("decode.retracted", kind="abort", request=0)
    assert simulate([(0, 8, 4)], faults=[never]).result.notes == [
        "fault 0 (abort) never took effect"
    ]
    with pytest.raises(InputError, match=r"did you mean decode\.transfer"):
        simulate([(0, 8, 4)], faults=[at("decode.transfr", kind="abort", request=0)])


def test_freeing_under_a_late_write_corrupts_where_the_reference_does_not():
    keys = {
        "script": [(0, 8, 4), (0.06, 8, 30)],
        "faults": [
            {"kind": "delay_write", "request": 0, "by_ms": 150},
            at("prefill.write", kind="abort", request=0),
        ],
    }
    assert simulate(**keys).result.verdict == "ok"
    finding = simulate(**keys, patches=["decode-frees-pages-under-inflight-write"]).result.finding
    assert (finding.verdict, finding.requests) == ("corruption", [1, 0])
    assert "a transfer for request 0 on prefill0/rank0" in finding.details[1]
    assert "held by request 0" in finding.details[2] and "then by request 1" in finding.details[2]


def freed_by_s(log):
    return max(at_ns for at_ns, _, _ in log.of(events.Released, owner=0)) / 1e9


@pytest.mark.parametrize(("message", "by_s"), [("destinations", 1.1), ("status", 2.1)])
def test_a_lost_message_holds_memory_for_one_timer(message, by_s):
    first, log = under({"kind": "lose_message", "message": message, "request": 0})
    assert first.outcome == "failed"
    assert freed_by_s(log) < by_s


@pytest.mark.parametrize("message", ["cancel", "status"])
def test_a_cancel_is_repeated_until_it_is_answered(message):
    _, log = under(
        {"kind": "lose_leg", "role": "prefill", "request": 0},
        {"kind": "lose_message", "message": message, "request": 0},
        at("decode.transfer", kind="abort", request=0),
    )
    assert log.of(events.Reached, point="cancel_repeated")
    assert freed_by_s(log) < 0.2


@pytest.mark.parametrize("by_ms", [0, 20, 500])
@pytest.mark.parametrize("message", ["destinations", "status"])
def test_a_repeated_message_changes_nothing(message, by_ms):
    first, _ = under(
        {"kind": "duplicate_message", "message": message, "request": 0, "by_ms": by_ms}
    )
    assert first.outcome == "completed"


def test_repeated_destinations_do_not_revive_a_cancelled_room():
    _, log = under(
        {"kind": "duplicate_message", "message": "destinations", "request": 0, "by_ms": 50},
        {"kind": "delay_leg", "role": "prefill", "request": 0, "by_ms": 100},
        at("decode.transfer", kind="abort", request=0),
    )
    assert not log.of(events.WriteStarted, rid=0)


@pytest.mark.parametrize("kind", ["lose_message", "duplicate_message"])
def test_a_control_request_may_be_lost_or_repeated(kind):
    first, _ = under(
        {"kind": kind, "message": "control"}, {"kind": "flush_cache", "role": "prefill", "at_s": 1}
    )
    assert first.outcome == "completed"


@pytest.mark.parametrize(("limit_s", "verdict"), [(0.5, "ok"), (0.001, "corruption")])
def test_a_write_that_times_out_keeps_its_pages_until_it_cannot_land(limit_s, verdict):
    log, late = Log(), {"kind": "timeout_write", "request": 0, "by_ms": 80}
    keys = {"timeouts": TIMEOUTS | {"late_write_s": limit_s}, "observers": [log]}
    keys["prefill"] = {"max_total_tokens": 32}
    run = simulate([(0, 8, 4), (0.06, 8, 20)], faults=[late], **keys)
    assert (run.result.verdict, run.requests[0].outcome) == (verdict, "failed")
    assert freed_by_s(log) == pytest.approx(0.05 + limit_s, abs=0.015)


def test_one_chunk_can_be_delayed_alone():
    late = {"kind": "delay_write", "request": 0, "chunk": 2, "by_ms": 300}
    _, log = under(
        late, script=((0, 12, 2), (5, 8, 4)), prefill={"chunked_prefill_size": 4}, decode={}
    )
    starts, ends = (
        log.of(kind, rid=0, part="kv") for kind in (events.WriteStarted, events.WriteEnded)
    )
    assert [round((end[0] - start[0]) / 1e6) for start, end in zip(starts, ends, strict=True)] == [
        0,
        300,
        0,
    ]


@pytest.mark.parametrize(("percent", "at_s"), [(100, 1), (-50, 4)])
def test_a_drifting_clock_moves_the_timers(percent, at_s):
    lost = {"kind": "lose_message", "message": "status", "request": 0}
    _, log = under(lost, {"kind": "clock_drift", "role": "decode", "percent": percent})
    assert log.of(events.TimedOut, rid=0)[0][0] / 1e9 == pytest.approx(at_s, abs=0.001)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_refused_leg_frees_the_other_at_once(role):
    first, log = under({"kind": "refuse_leg", "role": role, "request": 0, "by_ms": 5})
    assert first.reason == f"{role}: the server refused the request"
    assert freed_by_s(log) < 0.01
