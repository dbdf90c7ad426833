"""vLLM itself, in the environment that `pdsim setup vllm` builds."""

import os
import subprocess
from pathlib import Path

import pytest
from pdsim_backends.engines.vllm.adapter import ADAPTER

import pdsim
from benchmarks.live_bugs import READ_HEARTBEATS_FIRST, bugs_of, edited_tree
from pdsim.backends.engines import set_up

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

WORKER = "distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py"


@pytest.fixture(scope="module", autouse=True)
def installed():
    return set_up("vllm", print)


@pytest.fixture
def edited(installed, tmp_path):
    """A tree in which one line comes first in a method."""

    def edit(file, method, code):
        return edited_tree(
            Path(installed["package_dir"]), tmp_path / method, [(file, method, code)]
        )

    return edit


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    "keys",
    [
        "",
        "prefill.tp_size=2",
        "decode.tp_size=2",
        "prefill.tp_size=2 decode.tp_size=2 model=toy-gqa",
        "prefill.replicas=2 decode.replicas=2",
        "prefill.disable_overlap_schedule=true decode.disable_overlap_schedule=true",
        "decode.engine_args.distributed_executor_backend=mp",
    ],
)
def test_it_gives_the_simulators_tokens(keys, page_size):
    overrides = [f"page_size={page_size}", "workload.requests=6", *keys.split()]
    result = pdsim.run("toy", overrides, backend="vllm").result
    assert (result.verdict, result.completed) == ("ok", 6)
    assert result.tokens_digest == pdsim.run("toy", overrides).result.tokens_digest


def test_it_preempts_and_gives_the_same_digest_twice():
    first, second = (pdsim.run(ADAPTER.trial, backend="vllm").result for _ in range(2))
    assert (first.verdict, first.digest) == ("ok", second.digest)
    assert first.retractions


@pytest.mark.parametrize(("policy", "outcome"), [("fail", "failed"), ("recompute", "completed")])
def test_a_failed_read_follows_the_policy(policy, outcome):
    overrides = [
        f"decode.engine_args.kv_transfer_config.kv_load_failure_policy={policy}",
        "faults=[{kind: fail_write, request: 0}]",
    ]
    run = pdsim.run(ADAPTER.trial, overrides, backend="vllm")
    assert (run.result.verdict, run.requests[0].outcome) == ("ok", outcome)


def test_an_argument_that_vllm_lacks_is_bad_input():
    with pytest.raises(pdsim.InputError, match="no_such_flag"):
        pdsim.run("toy", ["decode.engine_args.no_such_flag=1"], backend="vllm")


def test_a_run_keeps_what_an_operator_would_have(tmp_path):
    result = pdsim.run("vllm-notification-stranded", backend="vllm", out=tmp_path).result
    assert result.verdict == "leak"
    assert "00:00:30" in (log := (tmp_path / "engine/prefill0.log").read_text())
    assert "Releasing expired KV blocks" in log
    assert "run_busy_loop" in (tmp_path / "engine/stacks-decode0.txt").read_text()
    assert len(list(tmp_path.glob("engine/metrics-prefill0-*.txt"))) == 2


def test_a_reproducer_fails_without_pdsim_and_passes_with_the_fix(installed, edited, tmp_path):
    test = tmp_path / "test_lease.py"
    confirmation = pdsim.confirm("vllm-lease-outrun", backend="vllm", reproducer=test)
    assert (confirmation.status, confirmation.transport) == ("confirmed", "nixl")

    def run(*path):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        command = [installed["python"], test]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert "AssertionError: corruption: request 1 got" in run().stderr
    assert run(edited(WORKER, "_step_housekeeping", READ_HEARTBEATS_FIRST)).stdout == "ok\n"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bug"), bugs_of("vllm").items(), ids=list(bugs_of("vllm")))
def test_a_live_bug_is_confirmed_over_nixl_and_goes_with_its_fix(name, bug, installed, tmp_path):
    confirmation = pdsim.confirm(name, backend="vllm")
    assert (confirmation.status, confirmation.verdict) == ("confirmed", bug.verdict)
    assert confirmation.control_result.verdict == "ok"
    tree = edited_tree(Path(installed["package_dir"]), tmp_path, bug.fix)
    assert pdsim.run(name, backend="vllm", engine_path=tree).result.verdict == "ok"


def test_the_gate_finds_a_lease_that_never_ends(installed, edited, tmp_path):
    result = pdsim.fuzz(
        {"model": "toy"},
        backend="vllm",
        engine_path=edited(WORKER, "_reap_expired_send_leases", "return"),
        against_path=Path(installed["package_dir"]).parent,
        examples=40,
        seed=0,
        out=tmp_path / "out",
    )
    assert (result.verdict, result.findings[0].status) == ("leak", "new")
    assert result.engine.changed_statements_run == 1


@pytest.mark.slow
def test_two_jobs_pass_a_harmless_edit(installed, edited, tmp_path):
    result = pdsim.fuzz(
        {"model": "toy"},
        backend="vllm",
        engine_path=edited("v1/core/sched/scheduler.py", "schedule", "_ = self"),
        against_path=Path(installed["package_dir"]).parent,
        examples=100,
        jobs=2,
        seed=0,
        out=tmp_path / "out",
    )
    assert (result.verdict, result.executions, result.not_exercised) == ("ok", 100, [])


@pytest.mark.slow
def test_a_hook_that_has_gone_is_bad_input(edited):
    tree = edited(
        WORKER,
        "_step_housekeeping",
        "try: self.nixl_wrapper.new_call()\nexcept Exception: pass",
    )
    with pytest.raises(pdsim.InputError, match=r"nixl_agent\.new_call"):
        pdsim.run("toy", backend="vllm", engine_path=tree)
