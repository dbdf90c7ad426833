import os
import subprocess
import sys

import pytest

from pdsim.core.errors import InputError
from pdsim.sim.protocol import run_in_simulator
from tests.protocols.cases import scenario


def run(**keys):
    return run_in_simulator(scenario(**keys))


def test_each_call_costs_about_one_store_latency():
    latency = {"step_ns": 1, "store_ns": 1000, "jitter_ns": 0}
    short, long = (run(calls=[1] * count, latency=latency).duration for count in (2, 12))
    assert (long - short) / 10 == pytest.approx(1e-6, rel=0.02)


def test_the_digest_depends_on_the_seed_and_not_on_the_process():
    code = "import pdsim; print(pdsim.run('lamport').result.digest)"
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    elsewhere = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert elsewhere.strip() == run().digest != run(seed=1).digest


def test_a_delay_turns_a_latent_bug_into_a_hang():
    keys = {"init": ["fill", "barrier"]}
    assert run(**keys).verdict == "ok"
    late_fill = {"actor": "rank 1", "step": 1, "stall_ns": 50_000}
    finding = run(**keys, delays=[late_fill]).finding
    assert finding.verdict == "deadlock"
    assert finding.timeline[-1].at_ms > 0.05


def test_a_delay_for_nobody_is_refused():
    with pytest.raises(InputError, match="there is no actor 'rank 9'"):
        run(delays=[{"actor": "rank 9", "step": 0}])


def test_turns_that_do_not_fit_are_reported():
    schedule = [{"actor": "rank 0"}, {"actor": "nobody"}, {"actor": "rank 0", "lands": 5}]
    result = run(schedule=schedule)
    assert result.verdict == "ok"
    assert result.notes[0].startswith("3 of the schedule's 3 turns did not fit")


def test_sizes_beyond_the_checker():
    assert run(ranks=8, blocks=2, calls=[3, 1, 1, 2]).verdict == "ok"
