"""SPIN and `check` must reach the same findings in the buffer rotation."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.protocols.cases import verdict

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="needs SPIN"),
]

CASES = [
    {},
    {"buffers": 2},
    {"buffers": 2, "clear": "same-call"},
    {"buffers": 1},
    {"buffers": 1, "clear": "same-call"},
    {"clear_extent": "current"},
    {"clear_extent": "current", "calls": [1, 1, 1, 1]},
    {"init": ["fill", "device_sync"]},
]


def spin_findings(folder, keys):
    sizes = "+".join(f"((c)=={call})*{size}" for call, size in enumerate(keys["calls"]))
    defines = {
        "RANKS": keys["ranks"],
        "BUFFERS": keys.get("buffers", 3),
        "SIZE(c)": f"({sizes})",
        "SAME_CALL": int("clear" in keys),
        "BY_CURRENT": int("clear_extent" in keys),
        "BARRIER": int("init" not in keys),
    }
    header = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    (folder / "model.pml").write_text(header + Path(__file__).with_name("rotation.pml").read_text())

    def run(*command):
        options = {"capture_output": True, "text": True, "check": True, "timeout": 200}
        return subprocess.run(command, cwd=folder, **options).stdout

    run("spin", "-a", "model.pml")
    run("gcc", "-DSAFETY", "-DCOLLAPSE", "-w", "-o", "pan", "pan.c")
    found = set()
    for finding, ignore_the_other, message in (
        ("corruption", "-E", "assertion violated"),
        ("deadlock", "-A", "invalid end state (at depth"),
    ):
        report = run("./pan", ignore_the_other, "-w22")
        assert "too small" not in report and "invalid array index" not in report
        if int(re.search(r"errors: (\d+)", report)[1]):
            assert message in report
            found.add(finding)
        else:
            assert "Search not completed" not in report
    return found


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_spin_agrees(ranks, case, tmp_path):
    keys = {"ranks": ranks, "calls": [2, 1, 1, 2], "memory_model": "sc", "tearing": "none"} | case
    ours = {verdict(**keys, ignore=[other]) for other in ("deadlock", "corruption")} - {"ok"}
    assert spin_findings(tmp_path, keys) == ours
