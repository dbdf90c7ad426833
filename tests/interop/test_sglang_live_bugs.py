"""The bugs that are live in the newest SGLang. Each has a control, and a fix that makes it pass."""

import os
import subprocess

import pytest

import pdsim
from benchmarks.live_bugs import bugs_of
from tests.interop.releases import CURRENT, PYTHONS, needs_current, with_statements

pytestmark = [pytest.mark.interop, needs_current]

BUGS = bugs_of("sglang")
OVER_NIXL = "sglang-pipeline-over-nixl"
OVERRIDES = [f"scheduler={CURRENT}"]


def run(name, *overrides, **options):
    return pdsim.run(
        name, [*OVERRIDES, *overrides], backend="sglang", engine_python=PYTHONS[CURRENT], **options
    ).result


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if "late-w" in name else pytest.mark.slow)
        for name in BUGS
        if name != OVER_NIXL
    ],
)
def test_a_live_bug_is_confirmed_over_mooncake_beside_a_clean_control(name):
    confirmation = pdsim.confirm(name, OVERRIDES, engine_python=PYTHONS[CURRENT])
    assert (confirmation.status, confirmation.verdict) == ("confirmed", BUGS[name].verdict)
    assert confirmation.control_result.verdict == "ok"


@pytest.mark.slow
def test_a_pipeline_crashes_over_nixl_and_a_single_stage_does_not():
    assert "requires layer ids" in run(OVER_NIXL, transport="nixl").finding.summary
    assert run(OVER_NIXL, "prefill.pp_size=1", transport="nixl").verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_live_bug_goes_with_its_fix(name, tmp_path):
    tree = str(with_statements(tmp_path, BUGS[name].fix))
    transport = "nixl" if name == OVER_NIXL else None
    assert run(name, engine_path=tree, transport=transport).verdict == "ok"


def test_a_reproducer_fails_without_pdsim_and_passes_with_the_fix(tmp_path):
    name, test = "sglang-denied-session", tmp_path / "test_denied.py"
    pdsim.confirm(name, OVERRIDES, engine_python=PYTHONS[CURRENT], reproducer=test)

    def python(*arguments, tree=""):
        environment = os.environ | {"PYTHONPATH": str(tree)}
        command = [PYTHONS[CURRENT], *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    assert "ModuleNotFoundError" in python("-c", "import pdsim").stderr
    assert "AssertionError: stall" in python(test).stderr
    assert python(test, tree=with_statements(tmp_path / "fixed", BUGS[name].fix)).stdout == "ok\n"


@pytest.mark.parametrize("name", ["sglang-room-leak", "sglang-retraction-deadlock"])
def test_a_bug_of_0_5_23_that_has_been_repaired_is_gone(name):
    assert run(name, transport="memory").verdict == "ok"


def test_a_write_into_freed_pages_is_found_though_nobody_reads_them():
    alone = "workload.script=[{input_tokens: 40, output_tokens: 4}]"
    options = {"backend": "sglang", "engine_python": PYTHONS[CURRENT], "transport": "memory"}
    finding = pdsim.run("sglang-late-write", [*OVERRIDES, alone], **options).result.finding
    assert finding.mechanism == "a write lands in pages that decode has freed"
