"""A real Dask cluster on the loopback, and tasks for workers to run."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdsim.core.errors import InputError


@contextmanager
def dask_cluster(folder, workers=2):
    pytest.importorskip("distributed")
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "TMPDIR": str(folder),
        "DASK_LOGGING__DISTRIBUTED": "critical",
    }
    processes = []

    def start(*arguments):
        command = [sys.executable, Path(__file__).with_name("dask_node.py"), folder, *arguments]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        return processes[-1]

    try:
        address = start().stdout.readline().strip()
        for worker in [start(address) for _ in range(workers)]:
            assert worker.stdout.readline().startswith("tcp://127.0.0.1:")
        yield SimpleNamespace(address=address, scheduler=processes[0], workers=processes[1:])
    finally:
        for process in processes:
            with process:
                process.kill()


def is_running(pid):
    """An orphan that nobody has reaped counts as ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def wait_until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def count_and_die(task):
    """Counts to four. Each file in the folder is a life that it loses after two."""
    name, lives = task
    for number in range(4):
        if number == 2 and (life := next(Path(lives).iterdir(), None)) and name == "frail":
            life.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        yield name, number


def tell_pid_and_hang(task):
    yield os.getpid()
    time.sleep(3600)


def fail(task):
    yield 1
    raise InputError("bad input") if task == "input" else KeyError("a bug")


def read(path):
    yield path, os.path.dirname(path).count(os.sep), Path(path).read_text()
