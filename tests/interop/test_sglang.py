"""`--backend sglang`: SGLang's own schedulers, under pdsim's clock, faults and judge."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

import pdsim
from pdsim.cli.main import main
from pdsim.core import events
from tests.interop.releases import (
    CURRENT,
    PYTHONS,
    RELEASES,
    each_modelled_release,
    each_release,
    needs_current,
    needs_old,
)

pytestmark = pytest.mark.interop

# Chunks, a shared prefix, two samples, an early stop and a retraction.
BUSY = {
    "model": "toy",
    "timing": {},
    "prefill": {"chunked_prefill_size": 16, "max_total_tokens": 256},
    "decode": {"max_total_tokens": 80, "num_reserved_decode_tokens": 4},
    "workload": {
        "script": [
            {"input_tokens": 20, "output_tokens": 30, "prefix_tokens": 8},
            {"input_tokens": 12, "output_tokens": 40, "prefix_tokens": 8},
            {"at_s": 2, "input_tokens": 9, "output_tokens": 3, "max_new_tokens": 8, "samples": 2},
        ]
    },
}
ONE = {
    "model": "toy",
    "timing": {},
    "timeouts": {"bootstrap_s": 0.5, "waiting_s": 0.5},
    "workload": {"script": [{"input_tokens": 10, "output_tokens": 4}]},
}


def run(scenario, scheduler, *overrides, **options):
    options.setdefault("sglang_python", str(PYTHONS[scheduler]))
    return pdsim.run(scenario | {"scheduler": scheduler}, overrides, backend="sglang", **options)


@each_release
@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "overlap"),
    [
        (1, 1, True),
        (2, 2, False),
        pytest.param(1, 1, False, marks=pytest.mark.slow),
        pytest.param(2, 2, True, marks=pytest.mark.slow),
        pytest.param(2, 1, True, marks=pytest.mark.slow),
        pytest.param(1, 2, True, marks=pytest.mark.slow),
    ],
)
def test_tokens_equal_the_reference_engines(scheduler, prefill_tp, decode_tp, overlap):
    overrides = [f"prefill.tp_size={prefill_tp}", f"decode.tp_size={decode_tp}"]
    overrides += [
        f"{role}.disable_overlap_schedule={not overlap}" for role in ("prefill", "decode")
    ]
    result = run(BUSY, scheduler, *overrides).result
    assert (result.verdict, result.completed) == ("ok", 3)
    assert result.retractions > 0
    assert result.tokens_digest == pdsim.run(BUSY).result.tokens_digest
    assert f"SGLang {RELEASES[scheduler]} ran" in " ".join(result.notes)


@each_release
def test_a_run_repeats_exactly(scheduler):
    scenario = BUSY | {"faults": [{"kind": "fail_write", "request": 1}]}
    assert len({run(scenario, scheduler).result.digest for _ in range(2)}) == 1


@each_release
def test_sglangs_own_timer_runs_on_the_scenarios_clock(scheduler):
    ended = []

    def observe(at_ns, node, event):
        if isinstance(event, events.TimedOut):
            ended.append((event.timer, round(at_ns / 1e6)))

    lost = ONE | {"faults": [{"kind": "lose_leg", "role": "decode", "request": 0}]}
    [request] = run(lost, scheduler, observers=[observe]).requests
    assert ended == [("bootstrap", 500)]
    assert request.outcome == "failed"
    assert "timed out" in request.reason


@each_release
def test_a_replica_is_really_killed_and_started_again(scheduler):
    script = [{"input_tokens": 10, "output_tokens": 4, "at_s": at_s} for at_s in (0, 1)]
    crash = {"kind": "crash", "role": "decode", "at_s": 0.02, "restart_after_ms": 100}
    outcome = run(ONE | {"workload": {"script": script}, "faults": [crash]}, scheduler)
    assert [request.outcome for request in outcome.requests] == ["failed", "completed"]


@needs_old
def test_a_wrong_token_counts_though_a_crash_follows_before_its_request_ends():
    """Prefill cuts request 0 to one token and sends that. Decode later runs out of pages."""
    script = [
        {"input_tokens": 13, "output_tokens": 7, "max_new_tokens": 11},
        {"input_tokens": 8, "output_tokens": 5},
    ]
    decode = {"max_total_tokens": 26, "max_running_requests": 1, "num_reserved_decode_tokens": 0}
    keys = {"prefill": {"max_total_tokens": 19}, "decode": decode, "workload": {"script": script}}
    seen = []
    outcome = run(ONE | keys, "sglang-0.5.3", observers=[lambda *told: seen.append(told[2])])
    assert any(isinstance(event, events.Crashed) for event in seen)
    assert (outcome.result.verdict, outcome.result.finding.requests) == ("corruption", [0])


@each_modelled_release
def test_a_clock_that_jumps_times_a_request_out_as_it_does_in_the_model(scheduler):
    skew = {"kind": "clock_skew", "role": "decode", "by_ms": 600}
    scenario = ONE | {"faults": [skew | {"when": {"point": "prefill.inflight"}}]}
    [simulated] = pdsim.run(scenario | {"scheduler": scheduler}).requests
    [real] = run(scenario, scheduler).requests
    assert real.outcome == simulated.outcome == "failed"


def ranks_and_forks():
    workers = [
        each for each in psutil.Process().children() if "inside/main.py" in str(each.cmdline())
    ]
    assert workers
    return workers, [child for worker in workers for child in worker.children(recursive=True)]


@needs_current
def test_a_run_past_its_wall_time_is_inconclusive_and_leaves_no_rank():
    run(ONE, CURRENT)
    _, before = ranks_and_forks()
    result = run(BUSY, CURRENT, timeout_s=0.001).result
    assert result.verdict == "inconclusive"
    assert "wall time" in result.finding.summary
    _, alive = psutil.wait_procs(set(ranks_and_forks()[1]) - set(before), timeout=10)
    assert not alive


@needs_current
def test_sglang_has_no_interface_but_loopback_and_leaves_no_shared_memory():
    before = set(Path("/dev/shm").glob("*sgl*"))
    result = run(ONE, CURRENT, "decode.tp_size=2").result
    assert set(Path("/dev/shm").glob("*sgl*")) <= before
    if any("network namespace" in note for note in result.notes):
        pytest.skip("this kernel makes no network namespace, and the result says so")
    for worker in ranks_and_forks()[0]:
        assert os.readlink(f"/proc/{worker.pid}/ns/net") != os.readlink("/proc/self/ns/net")


def test_a_python_without_sglang_is_refused_with_what_failed(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["run", "sglang-h6", "--backend", "sglang", "--sglang-python", sys.executable])
    assert exit.value.code == 2
    error = capsys.readouterr().err
    assert "could not import and hook SGLang" in error
    assert "no package named sglang" in error


def checkout(folder, edits):
    """A Python whose SGLang is a copy of 0.5.3 with some text replaced, as a user's branch is."""
    python = PYTHONS["sglang-0.5.3"]
    [installed] = Path(python).parents[1].glob("lib/*/site-packages/sglang")
    copy = shutil.copytree(installed, folder / "sglang")
    for name, (old, new) in edits.items():
        text = (copy / name).read_text()
        assert old in text
        (copy / name).write_text(text.replace(old, new, 1))
    wrapper = folder / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{python}" "$@"\n')
    wrapper.chmod(0o755)
    return str(wrapper)


UNKNOWN = {"version.py": ("0.5.3.post1", "0.5.4.dev0")}


@pytest.mark.slow
@needs_old
def test_an_unknown_version_that_passes_the_control_shows_its_fix(tmp_path):
    pop = "req = self.waiting_queue.pop(i)\n"
    free = "self.req_to_metadata_buffer_idx_allocator.free(req.metadata_buffer_index)"
    fix = {"srt/managers/scheduler.py": (pop, f"{pop}            {free}\n")}
    python = checkout(tmp_path, UNKNOWN | fix)
    confirmation = pdsim.confirm("sglang-h5-found", sglang_python=python)
    assert confirmation.status == "not reproduced"
    assert "slots" not in confirmation.finding.mechanism  # the room still leaks
    assert any("does not know this release" in note for note in confirmation.notes)


@pytest.mark.slow
@needs_old
def test_an_unknown_version_that_fails_the_control_is_refused(tmp_path):
    backwards = ("sender.send(page_indices)", "sender.send(page_indices[::-1].copy())")
    python = checkout(tmp_path, UNKNOWN | {"srt/disaggregation/prefill.py": backwards})
    with pytest.raises(pdsim.InputError, match=r"0\.5\.4\.dev0 is not a release.*corruption"):
        run(ONE, "sglang-0.5.3", sglang_python=python)


@pytest.mark.slow
@needs_old
def test_ranks_that_decide_differently_are_a_divergence(tmp_path):
    """One rank admits nothing, so only the other goes on to vote on the transfer."""
    check = "if not decode_req.waiting_for_input:"
    alone = (check, check.replace(":", " or self.tp_rank == 1:"))
    python = checkout(tmp_path, {"srt/disaggregation/decode.py": alone})
    result = run(ONE, "sglang-0.5.3", "decode.tp_size=2", sglang_python=python).result
    assert result.verdict in ("divergence", "deadlock")
    assert "pop_transferred" in result.finding.summary


@needs_old
def test_a_stuck_sample_is_not_taken_for_its_request():
    short = {"input_tokens": 1, "output_tokens": 1}
    scenario = {
        "model": "toy",
        "scheduler": "sglang-0.5.3",
        "timing": {"prefill_ms": 60, "decode_ms": 20},
        "decode": {
            "max_total_tokens": 37,
            "num_reserved_decode_tokens": 8,
            "clip_max_new_tokens": 1,
        },
        "workload": {"script": [short | {"output_tokens": 18, "samples": 2}, short, short]},
        "faults": [{"kind": "delay_write", "request": 1, "by_ms": 1161}],
    }
    summary = run(scenario, "sglang-0.5.3").result.finding.summary
    assert "request 0 sample 1 stays in decode.retracted" in summary
