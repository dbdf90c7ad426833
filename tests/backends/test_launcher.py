"""The command as a user runs it: how it ends, and what it leaves behind."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.backends.support import deployment_of, run_simulated

pytestmark = pytest.mark.real

PDSIM = [sys.executable, "-c", "from pdsim.cli.main import main; main()"]
PATIENCE_S = 120

# The first request completes, and the second runs for as long as anyone lets it.
ENDLESS = """
model: toy
patches: ["say.py:SayPid"]
decode: {tp_size: 2}
timing: {prefill_ms: 1, decode_ms: 20}
workload:
  script:
  - {at_s: 0, input_tokens: 8, output_tokens: 2}
  - {at_s: 0, input_tokens: 8, output_tokens: 20000}
"""
SAY_PID = """
import os
from pdsim.patches import DecodeScheduler, Patch

class SayPid(Patch):
    class Decode(DecodeScheduler):
        def finish(self, flight, output):
            if self.place.rank == 1 and flight.batch.rows[-1].start == 30:
                print("running in", os.getpid())
            super().finish(flight, output)
"""


class Command:
    """Everything that it starts inherits a TMPDIR of its own, by which it can be found."""

    def __init__(self, folder):
        self.folder = folder
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.environment = os.environ | {"TMPDIR": str(self.temporary)}
        self.processes = []

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.processes.append(
            subprocess.Popen(words, cwd=self.folder, env=self.environment, **pipes)
        )
        return self.processes[-1]

    def start_endless(self, *flags):
        """Gives the launcher, and the pid of a decode rank that is running."""
        (self.folder / "endless.yaml").write_text(ENDLESS)
        (self.folder / "say.py").write_text(SAY_PID)
        launcher = self.start(*PDSIM, "run", "endless.yaml", "--backend", "cpu", "--json", *flags)
        assert select.select([launcher.stderr], [], [], PATIENCE_S)[0]
        line = launcher.stderr.readline()
        assert line.startswith(b"running in"), line + launcher.stderr.read()
        assert len(self.alive()) == 5  # the launcher, the fork server and three ranks
        return launcher, int(line.split()[-1])

    def alive(self):
        mark, pids = f"TMPDIR={self.temporary}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if mark in path.read_bytes().split(b"\0"):
                    pids.append(int(path.parent.name))
            except OSError:
                pass
        return pids

    def listening_addresses(self):
        """As the kernel writes them, in hexadecimal."""
        links = {
            os.path.realpath(fd) for pid in self.alive() for fd in Path(f"/proc/{pid}/fd").iterdir()
        }
        inodes = {link.rpartition("[")[2][:-1] for link in links if "socket:[" in link}
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        return [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]

    def assert_nothing_is_left(self):
        """Ports and mappings go with their processes; files would not."""
        assert self.alive() == []
        assert list(self.temporary.glob("pdsim-*")) == []


@pytest.fixture
def command(tmp_path):
    command = Command(tmp_path)
    yield command
    for process in command.processes:
        process.terminate()
        process.communicate()


def result_of(process):
    output, errors = process.communicate(timeout=PATIENCE_S)
    assert output, errors.decode()
    assert b"Traceback" not in errors, errors.decode()
    return process.returncode, json.loads(output)


def test_ctrl_c_keeps_what_had_happened(command):
    launcher, _ = command.start_endless("--out", "out")
    launcher.send_signal(signal.SIGINT)
    status, result = result_of(launcher)
    assert (status, result["verdict"]) == (3, "inconclusive")
    assert (result["completed"], result["unfinished"]) == (1, 1)
    assert any(line.startswith("decode0/rank1 stands at") for line in result["finding"]["details"])
    assert json.loads((command.folder / "out/result.json").read_text()) == result
    command.assert_nothing_is_left()


def test_a_rank_killed_from_outside_is_a_crash(command):
    launcher, rank = command.start_endless()
    os.kill(rank, signal.SIGKILL)
    status, result = result_of(launcher)
    assert (status, result["verdict"], result["completed"]) == (1, "crash", 1)
    assert result["finding"]["summary"].startswith("decode0/rank1 went down")
    assert result["finding"]["summary"].endswith("killed by SIGKILL")
    command.assert_nothing_is_left()


def test_a_timeout_ends_even_a_rank_that_is_frozen(command):
    launcher, rank = command.start_endless("--timeout", "6")
    os.kill(rank, signal.SIGSTOP)
    status, result = result_of(launcher)
    assert (status, result["verdict"], result["completed"]) == (3, "inconclusive", 1)
    assert any(line.startswith("decode0/rank0 stands at") for line in result["finding"]["details"])
    command.assert_nothing_is_left()


def test_everything_listens_on_loopback_and_dies_with_the_launcher(command):
    launcher, _ = command.start_endless("--transport", "gloo")
    assert set(command.listening_addresses()) == {"0100007F"}
    launcher.kill()
    launcher.communicate(timeout=PATIENCE_S)  # the pipes close with their last holder
    deadline = time.monotonic() + PATIENCE_S
    while command.alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    command.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("master", "family"), [("127.0.1.1", socket.AF_INET), ("::1", socket.AF_INET6)]
)
def test_two_torchrun_agents_on_loopback(command, master, family):
    try:
        probe = socket.create_server((master, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {master}")
    with probe:
        port = probe.getsockname()[1]
    keys = {
        "decode": {"tp_size": 2},
        "workload": {"requests": 4, "input_tokens": 30, "output_tokens": 5},
    }
    (command.folder / "split.json").write_text(json.dumps({"model": "toy"} | keys))
    agents = [
        command.start(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
            *(f"--nproc-per-node={count}", f"--master-addr={master}", f"--master-port={port}"),
            *(f"--local-addr={master}", "--no-python", *PDSIM),
            *("run", "split.json", "--backend", "cpu", "--json"),
        )
        for node, count in enumerate((2, 1))  # so decode's TP group spans the two
    ]
    status, result = result_of(agents[0])
    assert (status, result["verdict"], result["completed"]) == (0, "ok", 4)
    assert result["tokens_digest"] == run_simulated(deployment_of(**keys)).result.tokens_digest
    assert (agents[1].communicate(timeout=PATIENCE_S)[0], agents[1].returncode) == (b"", 0)
    command.assert_nothing_is_left()
