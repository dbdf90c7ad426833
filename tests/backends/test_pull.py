"""Pull transfers on real ranks, over every transport that reads."""

import pytest

from pdsim.core.events import Reached
from tests.backends.support import (
    READING_WORLDS,
    TOPOLOGIES,
    deployment_of,
    pool,
    run_real,
    small_llama,
    world,
)
from tests.backends.test_matrix import check_against_simulator, crowded
from tests.support import Log

PULL = {"mode": "pull"}
RECOMPUTE = PULL | {"kv_load_failure_policy": "recompute"}


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("backend", READING_WORLDS)
def test_pulled_tokens(backend, topology, record_property):
    """One request's read fails, so that decode also computes a prompt beside its steps."""
    record_property("row", topology)
    faults = [{"kind": "fail_write", "request": 3}]
    deployment = crowded(**TOPOLOGIES[topology], transfer=RECOMPUTE, faults=faults)
    _, real = check_against_simulator(backend, deployment, record_property)
    assert not any(note.endswith("never took effect") for note in real.notes)


@pytest.mark.parametrize("backend", READING_WORLDS)
def test_pages_that_were_given_away_are_not_served_at_tp1to1(backend):
    script = [{"input_tokens": 12, "output_tokens": 4}, {"input_tokens": 13, "output_tokens": 4}]
    deployment = deployment_of(
        transfer=RECOMPUTE | {"lease_s": 0.3},
        prefill={"max_total_tokens": 16},
        workload={"script": script},
        faults=[{"kind": "delay_leg", "request": 0, "role": "decode", "by_ms": 2000}],
    )
    log = Log()
    result = run_real(backend, deployment, observers=(log,)).result
    assert (result.verdict, result.completed) == ("ok", 2)
    assert log.of(Reached, point="lease_found_gone", rid=0)


@pytest.mark.parametrize("backend", [world("cpu", "mooncake"), world("cpu", "nixl")])
def test_a_read_from_a_prefill_that_has_died_fails(backend):
    crash = {"kind": "crash", "role": "prefill", "when": {"point": "decode.read"}}
    deployment = deployment_of(
        transfer=RECOMPUTE,
        workload={"script": [{"input_tokens": 12, "output_tokens": 4}]},
        faults=[{"kind": "delay_write", "by_ms": 1500}, crash],
    )
    log = Log()
    result = run_real(backend, deployment, observers=(log,)).result
    assert (result.verdict, result.completed) == ("ok", 1)
    assert log.of(Reached, point="lease_read_failed")


@pytest.mark.parametrize("backend", [world("cpu", "nixl"), world("gpu", "nixl")])
def test_llama_gives_the_same_tokens_pushed_pulled_and_recomputed(backend):
    workload = {"script": [{"at_s": 0, "input_tokens": 60, "output_tokens": 6}]}
    ways = [{}, {"transfer": PULL}, {"transfer": RECOMPUTE, "faults": [{"kind": "fail_write"}]}]
    results = [run_real(backend, small_llama(workload=workload, **way)).result for way in ways]
    assert [(each.verdict, each.completed) for each in results] == [("ok", 1)] * 3
    assert len({each.tokens_digest for each in results}) == 1


async def listening_addresses(ports, place, addresses):
    import psutil

    sockets = psutil.Process().net_connections()
    return sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN})


@pytest.mark.real
def test_on_one_host_nixl_listens_on_loopback_alone():
    program = f"{__file__}:listening_addresses"
    for addresses in pool("cpu").call(deployment_of(), program, "nixl", None, 60).values():
        assert addresses and set(addresses) <= {"127.0.0.1", "::1"}
