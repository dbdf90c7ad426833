import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_with_peer_mapped_memory(ranks, tmp_path):
    script = Path(__file__).with_name("group_rank.py")
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), str(ranks), tmp_path / "store"])
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=90) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
