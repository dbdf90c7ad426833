import subprocess
import sys
import time

import pytest
from pdsim_backends.executors.turns import Turns

pytestmark = pytest.mark.real

TAKER = """
import sys
from pathlib import Path
from pdsim_backends.executors.turns import Turns

turns = Turns(Path(sys.argv[1], "card"))
turns.acquire()
with open(Path(sys.argv[1], "log"), "a") as log:
    log.write(sys.argv[2])
print(flush=True)
sys.stdin.read()
turns.release()
"""


def queue_up(folder, name, ticket, stdin=subprocess.DEVNULL):
    command = [sys.executable, "-c", TAKER, str(folder), name]
    taker = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE)
    # Closing a file drops this process's locks on it, so another process reads the counter.
    while subprocess.check_output(["head", "-c1", folder / "card"]) != bytes([ticket]):
        assert taker.poll() in (None, 0)
        time.sleep(0.01)
    return taker


def test_turns_come_in_the_order_asked(tmp_path):
    turns = Turns(tmp_path / "card")
    turns.acquire()
    takers = [queue_up(tmp_path, name, ticket) for ticket, name in enumerate("abc", 2)]
    assert not (tmp_path / "log").exists()
    turns.release()
    turns.acquire()
    assert (tmp_path / "log").read_text() == "abc"
    for taker in takers:
        taker.communicate()
    turns.close()


def test_a_killed_holder_holds_nobody_up(tmp_path):
    (tmp_path / "card").touch()
    holder = queue_up(tmp_path, "a", 1, stdin=subprocess.PIPE)
    holder.stdout.readline()
    waiter = queue_up(tmp_path, "b", 2)
    holder.kill()
    holder.communicate()
    waiter.communicate(timeout=30)
    assert (tmp_path / "log").read_text() == "ab"
