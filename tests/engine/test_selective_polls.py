"""Polling only the transfers that have news gives what polling them all gives."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdsim
from pdsim.core.events import Reached, TimedOut
from pdsim.engine.transfer.pull_holder import KVHolder
from pdsim.engine.transfer.push_receiver import KVReceiver
from tests.engine.test_equivalence import SEEDED
from tests.support import Log

PUSH, PULL = {"mode": "push"}, {"mode": "pull"}


@st.composite
def overloads(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    return {
        "seed": draw(st.integers(0, 99)),
        "transfer": one_of(PUSH, PULL) | {"lease_s": one_of(0.024, 0.004, 30)},
        "timeouts": {
            "waiting_s": one_of(0.02, 0.05, 300),
            "heartbeat_interval_s": one_of(0.004, 5),
        },
        "link": {"bandwidth_gb_per_s": one_of(50, 1), "latency_us": one_of(10_000, 3000, 10)},
        "prefill": {
            "tp_size": one_of(1, 2),
            "pp_size": one_of(1, 1, 2),
            "replicas": one_of(1, 2),
            "chunked_prefill_size": one_of(32, 128),
        },
        "decode": {"tp_size": one_of(1, 2), "max_running_requests": one_of(None, 2)},
        "workload": {
            "requests": 14,
            "rate_per_s": one_of(200, 2000),
            "input_tokens": {"distribution": "uniform", "min": 20, "max": 80},
            "output_tokens": 4,
        },
    }


def outcome(keys, literal=False):
    log = Log()
    run = pdsim.run(keys, literal=literal, observers=[log])
    # One rank stands for its TP group, so only the times and the requests are compared.
    timeouts = {(at_ns, event.rid, event.timer) for at_ns, _, event in log.of(TimedOut)}
    repeats = {(at_ns, event.rid) for at_ns, _, event in log.of(Reached, point="cancel_repeated")}
    return run.result.verdict, run.requests, timeouts, repeats


def test_the_same_transfers_end_and_time_out_at_the_same_times():
    seen = Counter()

    @settings(SEEDED, max_examples=40)
    @given(overloads())
    def check(keys):
        *_, timeouts, repeats = fast = outcome(keys)
        assert fast == outcome(keys, literal=True)
        seen.update({timer for *_, timer in timeouts} | ({"cancel"} if repeats else set()))

    check()
    assert min(seen["waiting"], seen["lease"], seen["cancel"]) >= 2


def test_each_of_several_leases_runs_out_at_its_own_time():
    script = [{"at_s": 0.03 * n, "input_tokens": 40, "output_tokens": 2} for n in range(8)]
    keys = {
        "transfer": PULL | {"lease_s": 0.1},
        "link": {"latency_us": 80_000},
        "workload": {"script": script},
    }
    *_, timeouts, _ = fast = outcome(keys)
    assert fast == outcome(keys, literal=True)
    assert len({at_ns for at_ns, _, timer in timeouts if timer == "lease"}) == 8


@pytest.mark.parametrize(("transfer", "end"), [(PUSH, KVReceiver), (PULL, KVHolder)])
def test_a_transfer_that_waits_is_not_polled_in_every_iteration(transfer, end, monkeypatch):
    polls, poll = Counter(), end.poll
    monkeypatch.setattr(end, "poll", lambda self, req: polls.update([req.rid]) or poll(self, req))
    keys = {
        "transfer": transfer,
        "prefill": {"chunked_prefill_size": 64},
        "decode": {"max_running_requests": 200 if transfer is PUSH else 1},
        "workload": {"script": [{"input_tokens": 64, "output_tokens": 8}] * 100},
    }
    assert pdsim.run(keys).result.completed == len(polls) == 100
    assert polls.total() < 10 * 100
