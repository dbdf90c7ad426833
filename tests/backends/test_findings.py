"""A planted bug gives the same finding on real processes as on the simulator."""

from pathlib import Path

import pytest

from tests.backends.support import deployment_of, run_real, run_simulated

pytestmark = pytest.mark.real

CPU = ("cpu", "mooncake")
PLANTED = Path(__file__).with_name("planted.py")
SHORT_TIMEOUTS = {"bootstrap_s": 1, "waiting_s": 1, "heartbeat_interval_s": 0.2, "http_s": 0.5}
TP2 = {"decode": {"tp_size": 2, "disable_overlap_schedule": True}}


def planted(patch, **keys):
    script = [{"at_s": 0, "input_tokens": 12, "output_tokens": 4}]
    patches = [f"{PLANTED}:{patch}"] if patch else []
    return deployment_of(patches=patches, workload={"script": script}, **keys)


def both(deployment):
    simulated, real = run_simulated(deployment).result, run_real(CPU, deployment).result
    assert real.finding, "the bug was not found"
    return simulated.finding, real.finding


@pytest.mark.parametrize(
    "patch", ["VotesAlone", "VotesOnOtherRequests", "VotesAtOtherLength", "LaunchesAnotherBatch"]
)
def test_collectives_that_differ_are_a_divergence_and_the_ranks_live(patch):
    simulated, real = both(planted(patch, **TP2))
    assert (real.verdict, real.mechanism) == ("divergence", simulated.mechanism)
    assert real.summary == simulated.summary
    for rank in ("decode0/rank0", "decode0/rank1"):
        assert any(line.startswith(f"{rank} stands at") for line in real.details)
    assert run_real(CPU, planted(None, **TP2)).result.verdict == "ok"


def test_a_ring_of_blocked_ranks_is_found_long_before_any_timeout():
    simulated, real = both(planted("SkipsAForwardPass", **TP2))
    assert (real.verdict, simulated.verdict) == ("deadlock", "deadlock")
    waits = {wait.waiter: wait for wait in real.waits}
    first, second = waits["decode0/rank0"], waits["decode0/rank1"]
    assert (first.operation, first.waits_for) == ("forward pass", ("decode0/rank1",))
    assert (second.operation, second.waits_for) == ("broadcast 'intake'", ("decode0/rank0",))
    assert first.stack[-1].endswith("in finish_oldest")
    assert any("part at call 1: decode0/rank0 entered a decode batch" in d for d in real.details)
    assert any(line.startswith("prefill0/rank0 stands at") for line in real.details)
    assert run_real(CPU, planted(None, **TP2)).result.verdict == "ok"


def test_stages_that_both_receive():
    _, real = both(planted("BothStagesReceive", prefill={"pp_size": 2}))
    ring = {(wait.waiter, wait.waits_for) for wait in real.waits if wait.operation == "recv"}
    assert real.verdict == "deadlock"
    assert ring == {
        ("prefill0/rank0", ("prefill0/rank1",)),
        ("prefill0/rank1", ("prefill0/rank0",)),
    }


@pytest.mark.parametrize(
    ("patch", "verdict"),
    [
        ("TakesALockTwice", "deadlock"),
        ("NeverAdmits", "stall"),
        ("KeepsItsSlot", "leak"),
        ("ReadsTheWrongPages", "corruption"),
        ("Raises", "crash"),
        ("NeverYields", "livelock"),
        ("RouterNeverYields", "livelock"),
    ],
)
def test_verdict(patch, verdict):
    timeouts = {} if "Yields" in patch else SHORT_TIMEOUTS
    simulated, real = both(planted(patch, timeouts=timeouts))
    assert (real.verdict, simulated.verdict) == (verdict, verdict)
    if verdict != "corruption":  # only the simulator knows whose KV a page holds
        assert real.mechanism == simulated.mechanism
