import csv
import errno
import json
import os
import pty
import re
import select
import shlex
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import pdsim as package
from pdsim.api import runs
from pdsim.backends import find_backend
from pdsim.core.findings import Finding
from tests.support import with_patch

COMMAND = [sys.executable, "-m", "pdsim"]
ONE_REQUEST = ["run", "quickstart", "--set", "workload.requests=1"]
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def after_each_run(monkeypatch):
    """Lets a test change what the real simulator returns."""

    def install(change):
        def backend(*arguments):
            run = find_backend("sim")(*arguments)
            change(run)
            return run

        monkeypatch.setattr(runs, "find_backend", lambda _: backend)

    return install


def test_the_summary_shows_where_ttft_goes(pdsim):
    done = pdsim("run", "toy")
    assert (done.status, done.err) == (0, "")
    assert "20 of 20 completed" in done.out and "verdict: ok" in done.out
    assert re.search(r"where TTFT goes.*prefill_forward +\d+\.\d\d +\d+%", done.out, re.DOTALL)


def test_json_files_and_the_api_agree(pdsim):
    done = pdsim("run", "toy", "--json", "--seed", 3, "--out", "a/b")
    result = package.run("toy", seed=3).result
    assert done.out == Path("a/b/result.json").read_text()
    assert package.read_result("a/b") == result
    assert result.digest != package.run("toy").result.digest
    rows = list(csv.DictReader(Path("a/b/requests.csv").read_text().splitlines()))
    assert sum(int(row["output_tokens"]) for row in rows) == result.total_output_tokens

    def mean(column):
        return pytest.approx(statistics.fmean(float(r[column]) for r in rows if r[column]), 1e-3)

    for name in ("ttft", "tpot", "e2e_latency"):
        assert getattr(result, f"mean_{name}_ms") == mean(f"{name}_ms")
    for stage, summary in result.stages.items():
        assert summary.mean_ms == mean(f"{stage}_ms")


def test_a_trace_with_a_failed_and_an_oversized_request(pdsim):
    Path("t").write_text("Timestamp,Request tokens,Response tokens\n1,9,2\n2,9,0\n3,999999,2\n")
    result = json.loads(pdsim("run", "quickstart", "--trace", "t", "--json").out)
    assert (result["verdict"], result["completed"], result["rejected"]) == ("ok", 1, 1)
    assert "left out" in result["notes"][0]
    summary = pdsim("run", "quickstart", "--trace", "t").out
    assert re.search(r"the first that was rejected is request 1: .* tokens", summary)


@pytest.mark.parametrize("command", [["run"], ["fuzz", "--examples", 2, "--jobs", 2]])
def test_a_patch_that_prints_leaves_the_json_whole(tmp_path, command):
    source = "class D(DecodeScheduler):\n def setup(self): print('debug', flush=True)"
    patches = f"patches={with_patch(tmp_path, source)}"
    words = [*COMMAND, *map(str, command), "toy", "--set", patches, "--json"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert json.loads(done.stdout)["verdict"] == "ok"
    assert "debug" in done.stderr


@pytest.mark.slow
def test_a_patch_that_blocks_is_stopped_and_named(tmp_path):
    source = "class D(DecodeScheduler):\n def commit(self, req): __import__('time').sleep(999)"
    words = [*COMMAND, "run", "toy", "--set", f"patches={with_patch(tmp_path, source)}", "--json"]
    finding = json.loads(subprocess.run(words, capture_output=True, timeout=120).stdout)["finding"]
    assert finding["verdict"] == "livelock"
    assert re.search(r"blocked for .* at \S*planted.py:5 in commit", finding["summary"])


@pytest.mark.parametrize(("verdict", "status"), [("leak", 1), ("inconclusive", 3)])
def test_a_finding_sets_the_status_and_its_command_replays_it(
    pdsim, after_each_run, verdict, status
):
    def plant(run):
        run.result.verdict = verdict
        run.result.finding = Finding(verdict=verdict, summary="planted", mechanism="")

    after_each_run(plant)
    done = pdsim("run", "toy", "--set", "link={latency_us: 5}", "--seed", 2)
    replay = shlex.split(re.search("replay: (.*)", done.out)[1])
    assert done.status == status
    assert pdsim(*replay[1:]) == done


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quickstrat"], "did you mean quickstart?"),
        (["absent.yaml"], "absent.yaml: no such file"),
        (["."], "is a folder"),
        (["toy", "--trace", "absent"], "absent: no such file"),
        (["toy", "--backend", "tpu"], "no backend 'tpu'"),
        (["toy", "--set", "\x1b[2J=1"], r"\x1b[2J: unknown key"),
        (["toy", "--out", os.devnull], "cannot write"),
        (["toy", "--sglang-python", "python3"], "needs --backend sglang"),
        (["toy", "--set", "workload={script: [{at_s: 1700000000}]}"], "up to 1,000,000"),
        (["lamport", "--set", "calls=[]"], "the list is empty"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(pdsim, arguments, message):
    done = pdsim("run", *arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_out_never_replaces_an_input(pdsim):
    Path("requests.csv").write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n0,1,1\n")
    Path("result.json").write_text('{"workload": {"requests": 1}}')
    assert "an input" in pdsim("run", "toy", "--trace", "requests.csv", "--out", ".").err
    for command in "run", "fuzz", "sweep", "validate", "confirm", "differ":
        assert "an input" in pdsim(command, "result.json", "--out", ".").err


@pytest.mark.parametrize("files_that_fit", [0, 1, 2])
def test_a_full_disk_keeps_the_old_files_and_still_prints_the_result(
    pdsim, monkeypatch, files_that_fit
):
    written = []

    def full(file):
        if len(written) == files_that_fit:
            raise OSError(errno.ENOSPC, "")
        written.append(file)

    pdsim("run", "toy", "--out", ".")
    before = {path: path.read_text() for path in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    done = pdsim("run", "toy", "--seed", 1, "--out", ".")
    assert done.status == 2 and "the disk is full" in done.err and "verdict: ok" in done.out
    assert {path: path.read_text() for path in Path().iterdir()} == before


def test_a_bug_does_not_pass_for_a_finding(pdsim, after_each_run):
    after_each_run(lambda run: 1 / 0)
    assert pdsim("run", "toy").status == 70


def test_running_out_of_memory_is_no_bug(pdsim, after_each_run):
    after_each_run(lambda run: bytes(2**62))
    done = pdsim("run", "toy")
    assert (done.status, done.err.count("\n")) == (2, 1)


def test_list(pdsim):
    assert re.search("quickstart +serving +Llama", pdsim("list").out)
    listed = json.loads(pdsim("list", "--json").out)
    assert listed["hardware"]["a100-sxm"] == "datasheet"
    assert all(Path(entry["path"]).stem == entry["name"] for entry in listed["scenarios"])


def test_the_manual_names_every_command_and_public_name(pdsim):
    page = (DOCS / "cli.md").read_text()
    commands = re.findall(r"^  (\w+) ", pdsim("--help").out.split("Commands:")[1], re.MULTILINE)
    assert "run" in commands
    assert [name for name in commands if f"`pdsim {name}" not in page] == []
    assert [name for name in dir(package) if f"`pdsim.{name}" not in page] == []


def test_a_run_imports_nothing_heavy():
    traced = [sys.executable, "-X", "importtime", *COMMAND[1:], *ONE_REQUEST]
    done = subprocess.run(traced, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "simpy" in imported
    assert not imported & {"numpy", "hypothesis", "jinja2", "rich", "torch"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_full_or_closed_standard_output():
    for command in COMMAND + ONE_REQUEST, [*COMMAND, "--help"]:
        with open("/dev/full", "w") as full:
            done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(COMMAND + ONE_REQUEST, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_full_standard_error_does_not_pass_for_a_finding():
    with open("/dev/full", "w") as full:
        assert subprocess.run([*COMMAND, "run", "no-such-scenario"], stderr=full).returncode == 2


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_is_clean(tmp_path):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "run", "quickstart", "--set", "workload.requests=1e7", "--out", tmp_path],
        stderr=terminal,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
    )
    try:
        shown = b""
        while b"/10000000" not in shown:
            assert select.select([screen], [], [], 60)[0]
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b""
        while select.select([screen], [], [], 0)[0]:
            shown += os.read(screen, 4096)
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)
    assert process.returncode == 130
    assert b"Traceback" not in shown and list(tmp_path.iterdir()) == []
