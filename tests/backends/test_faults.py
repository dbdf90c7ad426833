"""The scenario's faults on real processes, where the reference scheduler must survive each."""

import pytest

from pdsim.core import events
from pdsim.core.errors import InputError
from tests.backends.support import deployment_of, run_real, world

TIMEOUTS = {"bootstrap_s": 2, "waiting_s": 2, "heartbeat_interval_s": 0.2, "http_s": 1}
IN_TRANSFER = {"when": {"point": "decode.transfer", "request": 0}}
FAULTS = [
    {"kind": "abort", "request": 0, **IN_TRANSFER},
    {"kind": "delay_leg", "request": 0, "role": "prefill", "by_ms": 80},
    {"kind": "lose_leg", "request": 0, "role": "decode"},
    {"kind": "delay_message", "message": "status", "by_ms": 80},
    {"kind": "delay_write", "part": "metadata", "by_ms": 80},
    {"kind": "fail_write", "request": 0},
    {"kind": "timeout_write", "request": 0, "by_ms": 80},
    {"kind": "delay_write", "request": 0, "chunk": 1, "by_ms": 80},
    {"kind": "lose_message", "message": "status", "request": 0},
    {"kind": "duplicate_message", "message": "destinations", "request": 0, "by_ms": 20},
    {"kind": "refuse_leg", "role": "prefill", "request": 0, "by_ms": 5},
    {"kind": "clock_drift", "role": "decode", "percent": 100},
    {"kind": "fail_lookup"},
    {"kind": "pause", "role": "decode", "rank": 1, "for_ms": 100, **IN_TRANSFER},
    {"kind": "slow", "role": "prefill", "by_ms": 10, "for_ms": 100},
    {"kind": "clock_skew", "role": "decode", "by_ms": 5000, **IN_TRANSFER},
    {"kind": "full_socket", "role": "prefill", "for_ms": 100},
    {"kind": "partition", "role": "prefill", "for_ms": 100},
    {"kind": "flush_cache", "role": "prefill", **IN_TRANSFER},
    {"kind": "health_check", "role": "decode"},
]
SURVIVES_A_CRASH = [world(b, t) for b in ("cpu", "gpu") for t in ("mooncake", "gloo")]


def faulty(*faults, arrivals_s=(0, 0.02)):
    script = [{"at_s": at_s, "input_tokens": 12, "output_tokens": 4} for at_s in arrivals_s]
    return deployment_of(
        prefill={"tp_size": 2, "max_total_tokens": 256},
        decode={"tp_size": 2, "max_total_tokens": 1024},
        timing={"prefill_ms": 30, "decode_ms": 5},
        timeouts=TIMEOUTS | {"late_write_s": 0.5},
        workload={"script": script},
        faults=list(faults),
    )


@pytest.mark.real
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault["kind"])
def test_each_fault_takes_effect_and_is_survived(fault):
    seen = []
    observers = (lambda at_ns, node, event: seen.append((at_ns, event)),)
    result = run_real(("cpu", "mooncake"), faulty(fault), observers=observers).result
    assert (result.verdict, result.finding) == ("ok", None)
    assert any(isinstance(event, events.FaultStarted) for _, event in seen)
    assert [at_ns for at_ns, _ in seen] == sorted(at_ns for at_ns, _ in seen)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("backend", SURVIVES_A_CRASH)
def test_a_replica_killed_during_a_write_serves_again_at_tp2to2(backend, role, record_property):
    record_property("row", role)
    deployment = faulty(
        {"kind": "delay_write", "request": 0, "by_ms": 1500},
        {"kind": "crash", "role": role, "when": {"point": "prefill.write"}, "restart_after_ms": 20},
        arrivals_s=(0, 4),
    )
    run = run_real(backend, deployment)
    assert (run.result.verdict, run.result.finding) == ("ok", None)
    assert [request.outcome for request in run.requests] == ["failed", "completed"]


@pytest.mark.real
def test_a_replica_that_stays_down_is_replaced_for_the_next_run():
    crash = {"kind": "crash", "role": "decode", **IN_TRANSFER}
    result = run_real(("cpu", "mooncake"), faulty(crash)).result
    assert (result.verdict, result.failed) == ("ok", 2)
    assert run_real(("cpu", "mooncake"), faulty()).result.completed == 2


@pytest.mark.real
@pytest.mark.parametrize("transport", ["nccl", "symm-mem", "mooncake-intra"])
def test_a_crash_is_refused_by_name_where_a_peer_could_not_outlive_it(transport):
    with pytest.raises(InputError, match=f"the `crash` fault cannot run on the {transport} "):
        run_real(("gpu", transport), faulty({"kind": "crash", "role": "decode"}))


@pytest.mark.real
def test_a_spare_that_was_not_needed_serves_a_later_run():
    crash = {"kind": "crash", "role": "decode", "restart_after_ms": 1}
    never = faulty(crash | {"when": {"point": "decode.retracted"}})
    for deployment in (never, faulty(), faulty(crash, arrivals_s=(3,))):
        result = run_real(("cpu", "gloo"), deployment, timeout_s=30).result
        assert (result.verdict, result.failed) == ("ok", 0)
