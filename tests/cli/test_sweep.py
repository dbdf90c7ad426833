import csv
import json
import os
import re
import shlex
import socket
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pdsim as package
from pdsim.report.store import to_json
from pdsim.study.sweep import journal
from tests.support import with_patch
from tests.workers.support import children_of, dask_cluster, wait_until

SMALL = {
    "timing": {"prefill_ms": 50, "decode_ms": 5},
    "prefill": {"chunked_prefill_size": 16},
    "workload": {"input_tokens": 16, "output_tokens": 2},
}
KEYS = {"gpus": 2, "tp_sizes": [1], "ttft_ms": 300, "requests": 20, "seeds": 2}
FLAGS = ["--gpus", 2, "--tp", 1, "--ttft-ms", 300, "--requests", 20, "--seeds", 2]


@pytest.fixture(scope="module")
def serial():
    return to_json(package.sweep(SMALL, **KEYS))


@pytest.fixture
def sweep(pdsim):
    Path("small.json").write_text(json.dumps(SMALL))
    return lambda *flags: pdsim("sweep", "small.json", *FLAGS, *flags)


@pytest.fixture
def trials(monkeypatch):
    """Those that this process has run."""
    run_trial, seen = journal.run_trial, []
    monkeypatch.setattr(journal, "run_trial", lambda trial: seen.append(trial) or run_trial(trial))
    return seen


def test_two_jobs_give_the_serial_result(sweep, serial):
    done = sweep("--jobs", 2, "--json")
    assert (done.status, done.out) == (0, serial)


@pytest.mark.slow
def test_a_cluster_that_loses_a_busy_worker_gives_the_serial_result(tmp_path):
    # The first task to pass the gate waits there to be killed, so its work is certainly lost.
    gate = tmp_path / "gate"
    waits_at_the_gate = f"""
    class Front(Router):
        def setup(self):
            super().setup()
            import os, time
            try:
                os.rename({str(gate)!r}, {str(gate)!r} + f"-{{os.getpid()}}")
            except FileNotFoundError:
                return
            time.sleep(3600)
    """
    scenario = SMALL | {"patches": with_patch(tmp_path, waits_at_the_gate)}
    expected = package.sweep(scenario, **KEYS)
    with dask_cluster(tmp_path) as cluster:

        def kill_a_worker_midway(done, total):
            if done == 2:
                gate.touch()
            elif done == 3:
                wait_until(lambda: list(tmp_path.glob("gate-*")))
                pid = int(next(tmp_path.glob("gate-*")).name.removeprefix("gate-"))
                [busy] = [each for each in cluster.workers if pid in children_of(each.pid)]
                busy.kill()

        result = package.sweep(
            scenario, **KEYS, cluster=cluster.address, on_progress=kill_a_worker_midway
        )
        assert sorted(worker.poll() or 0 for worker in cluster.workers) == [-9, 0]
    assert to_json(result) == to_json(expected)


def test_a_stopped_sweep_ranks_what_it_has_and_resumes(sweep, serial, trials):
    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    partial = package.sweep("small.json", **KEYS, out="out", on_progress=stop)
    assert (partial.verdict, len(partial.layouts), len(trials)) == ("inconclusive", 2, 3)
    of_seed_0 = [file for file in Path("out/searches").iterdir() if "seed=0" in file.read_text()]
    min(of_seed_0, key=Path.read_text).write_text('{"schema": 1, "brac')
    done = sweep("--out", "out", "--json")
    assert done.out == serial and "2 of the searches had been done" in done.err
    assert len(trials) == 3 + 12 - 2
    trials.clear()
    assert sweep("--out", "out", "--json").out == serial and trials == []


def test_a_changed_input_is_never_resumed(sweep, trials):
    for output_tokens in 2, 3:
        rows = "".join(f"{n},16,{output_tokens}\n" for n in range(20))
        Path("t").write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n" + rows)
        sweep("--trace", "t", "--seeds", 1, "--cost-error-percent", 0, "--out", "out")
    assert len(trials) == 4


def test_the_files_and_the_terminal_agree(sweep):
    flags = ["--vary", "description='=1+<b>'", "--tp", "1,3", "--gpus", 3, "--seeds", 1]
    done = sweep(*flags, "--cost-error-percent", 0, "--out", "out")
    result = json.loads(Path("out/result.json").read_text())
    rows = list(csv.DictReader(Path("out/layouts.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == [
        layout["name"] for layout in result["layouts"] + result["unfit"]
    ]
    per_gpu = [float(row["goodput_per_gpu"]) for row in rows[:-1]]
    assert per_gpu == sorted(per_gpu, reverse=True) and "does not divide" in rows[-1]["reason"]
    assert f"Best: {rows[0]['name']}," in done.out and "does not fit: 1 colocated(TP3)" in done.out
    overrides = shlex.split(rows[0]["overrides"])
    assert package.load("small.json", overrides).description == "=1+<b>"
    assert shlex.split(done.out.partition("To run the best:")[2])[1::2] == overrides
    tips = [title.text for title in ElementTree.parse("out/pareto.svg").findall(".//{*}title")]
    assert all(any(tip.startswith(row["name"]) for tip in tips) for row in rows[:-1])
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;" in page and "=1+<b>" not in page


def test_a_finding_under_load_sets_the_status_and_replays(sweep, pdsim, tmp_path):
    crashes_when_busy = """
    class Batcher(PrefillBatcher):
        def order_waiting(self):
            waiting = list(super().order_waiting())
            assert len(waiting) < 3
            return waiting
    """
    [patch] = with_patch(tmp_path, crashes_when_busy)
    done = sweep("--set", f"patches=[{patch}]", "--seeds", 1, "--cost-error-percent", 0)
    replayed = pdsim(*shlex.split(re.search("replay: (.*)", done.out)[1])[1:], "--json")
    assert (done.status, json.loads(replayed.out)["verdict"]) == (1, "crash")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", "1e9"], "more than 1,000 layouts"),
        (["--seeds", 33], "--seeds 33 is not between"),
        (["--ttft-ms", "nan"], "--ttft-ms nan is not between"),
        (["--gpus", "two"], "whole numbers"),
        (["--vary", "page_sise=1"], "did you mean page_size?"),
        (["--vary", "page_size"], "give a list of values"),
        (["--vary", "workload.rate_per_s=1,2"], "sets this key itself"),
        (["--set", "model=deepseek-v3"], "no layout of this sweep fits"),
        (["--set", "workload.max_concurrency=4"], "no arrival rate"),
        (["--out", os.devnull], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_simulation(sweep, trials, flags, message):
    done = sweep(*flags)
    assert (done.status, done.out, trials) == (2, "", [])
    assert message in done.err


@pytest.mark.slow
def test_an_unreachable_cluster_is_bad_input(sweep):
    pytest.importorskip("distributed")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and it never listens
        done = sweep("--cluster", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert done.status == 2 and "no Dask scheduler answers" in done.err
