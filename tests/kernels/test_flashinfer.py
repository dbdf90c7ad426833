"""FlashInfer's kernels, compiled from the installed wheel, and edited copies of them."""

import json
import re
import shutil

import pytest

from pdsim import api
from pdsim.cli.main import main
from pdsim.core.errors import InputError
from pdsim.importers.kernels import compile as nvcc
from pdsim.patches.protocols import load_model
from pdsim.search.exhaustive.check import check_model, check_protocol
from pdsim.search.protocol_fuzz import fuzz_protocol
from tests.kernels.faults import FAULTS, HARMLESS, ONE, ONESHOT, TWO, fusion
from tests.kernels.trees import HALF_FILL, KERNELS, installed_tree, real

pytestmark = pytest.mark.slow
# Fusion's own arrival is relaxed too: in the model a load is never passed by a later store.
MISSED = {"mnnvl-relaxed-arrival"}


def edited(edit, folder, **keys):
    copy = edit.applied(installed_tree(), folder)
    return real(edit.family, edit.algorithm, kernels=str(copy), **keys)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(("family", "algorithm"), KERNELS)
def test_the_kernels_pass(family, algorithm, dtype):
    keys = real(family, algorithm, dtype=dtype, calls=[3, 1, 2, 3], probes=dtype == "bf16")
    result = check_protocol(keys)[0]
    assert result.verdict == "ok"
    assert "calls of [3, 1, 2, 3] tokens" in result.bounds and "blocks x threads" in result.bounds
    assert re.search(r"within lines \d+.* of trtllm_\w+\.cuh", " ".join(result.notes))
    if keys.probes:
        assert not result.not_exercised and "4 ranks" in result.bounds
    elif family == "mnnvl":
        assert re.match(r"never ran: trtllm_mnnvl_allreduce\.cuh:\d+: \S", result.not_exercised[0])


@pytest.mark.parametrize(("family", "algorithm"), KERNELS)
def test_they_pass_the_fuzzer_at_four_ranks(family, algorithm):
    keys = real(family, algorithm, ranks=4, calls=[5, 1, 2, 5], pdl=True, probes=False)
    result = api.fuzz(keys, examples=3)
    assert result.verdict == "ok" and "4 ranks" in result.bounds and "launched as" in result.bounds


@pytest.mark.parametrize("family", ["fusion", "mnnvl"])
def test_the_search_of_every_state_agrees(family):
    assert check_model(load_model(real(family, ONE, calls=[1, 1])))[0].verdict == "ok"


@pytest.mark.parametrize(("kernel", "expected"), HALF_FILL.items(), ids=str)
def test_the_16_bit_fill(kernel, expected):
    family, algorithm, dtype = kernel
    # There the probes add one-shot calls, whose failure must not be blamed on two-shot.
    probes = kernel == ("fusion", TWO, "fp32")
    keys = real(family, algorithm, dtype=dtype, fill="half", probes=probes)
    assert check_protocol(keys)[0].verdict == expected


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in MISSED])
def test_a_fault_is_found_named_by_line_and_replayed(name, tmp_path):
    result = api.check(edited(FAULTS[name], tmp_path), out=tmp_path / "found")
    assert result.verdict in ("corruption", "deadlock")
    assert re.search(r"allreduce\w*\.cuh:\d+", result.finding.summary)
    assert api.run(result.counterexample).result.finding.summary == result.finding.summary


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_passes(name, tmp_path):
    keys = edited(HARMLESS[name], tmp_path, calls=[3, 1, 1, 3], pdl=True, probes=False)
    assert check_protocol(keys)[0].verdict == "ok"


def test_the_fuzzer_finds_a_fault_that_needs_a_late_rank(tmp_path):
    keys = edited(FAULTS["mnnvl-two-buffers"], tmp_path, probes=False)
    assert fuzz_protocol(keys, seconds=None, examples=300).finding


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "done = __all_sync(~0u, true);",
            r"`vote\..* at trtllm_allreduce_fusion\.cuh:\d+ is not under",
        ),
        ("done = no_such_name;", r"(?s)do not compile.*fusion\.cuh\(\d+\).*no_such_name"),
    ],
)
def test_a_tree_that_cannot_be_checked_is_refused(code, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        check_protocol(edited(fusion(ONE, ONESHOT, "done = true;", code), tmp_path))


def test_a_copy_anywhere_is_not_compiled_again(tmp_path, monkeypatch, capsys):
    nvcc.compile_ptx(real("fusion", ONE))
    monkeypatch.delattr(nvcc, "_compile")
    checkout = tmp_path / "my $branch, é"
    shutil.copytree(installed_tree(), checkout / "include")
    with pytest.raises(SystemExit, match="0"):
        main(["check", "lamport", "--set", "probes=false", "--kernels", str(checkout), "--json"])
    assert "fusion one-shot" in json.loads(capsys.readouterr().out)["bounds"]


def test_one_run_says_what_it_covered():
    notes = api.run("lamport", ["kernel_family=mnnvl"], kernels=installed_tree()).result.notes
    assert "launched as [1x2" in notes[0] and notes[1].startswith("never ran: trtllm_mnnvl")
