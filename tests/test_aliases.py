"""Code that was written against a release keeps running."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from pdsim.core import aliases
from tests.support import simulate, with_patch

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("old", [name for name in aliases.MODULES if name.startswith("pdsim.")])
def test_an_old_module_is_the_new_one(old):
    assert import_module(old) is import_module(aliases.MODULES[old])


@pytest.mark.parametrize("module", [name for name in aliases.NAMES if name.startswith("pdsim.")])
def test_old_names_resolve_and_others_do_not(module):
    assert all(getattr(import_module(module), old) is not None for old in aliases.NAMES[module])
    assert not hasattr(import_module(module), "never_was")


def test_a_piece_can_be_replaced_under_its_old_name(tmp_path):
    source = """
    class Sender(KVSender):
        def stir(self, room):
            super().stir(room)
            assert room.req.rid not in self.stirred, self.scheduler.slots.free
    """
    finding = simulate([(0, 8, 4)], patches=with_patch(tmp_path, source)).result.finding
    assert finding.mechanism == "AssertionError in stir"


@pytest.mark.slow
def test_the_released_commits_files_and_programs_still_work():
    check = ROOT.parent / "shared" / "released" / "check.py"
    if not check.exists():
        pytest.skip("the record of releases is not beside this checkout")
    done = subprocess.run([sys.executable, check, ROOT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
