import pytest

from pdsim import api
from pdsim.core.errors import InputError
from pdsim.importers.kernels.compile import HEADERS, _digest
from pdsim.protocols.flashinfer.probes import kernel_probes
from tests.protocols.cases import check, scenario


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    for header in HEADERS.values():
        (tmp_path / header).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / header).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "needs nvcc"),
        ({"ranks": 3}, "take 2, 4, 8, 16 ranks"),
        ({"algorithm": "flag-one-shot"}, "have no flag-one-shot"),
        ({"algorithm": "phase-two-shot", "kernel_family": "mnnvl"}, "have no phase-two-shot"),
        ({"algorithm": "phase-two-shot", "token_packets": 1}, "blocks of 2 to 1024 threads"),
        ({"token_packets": 3, "cluster_size": 2}, "token_packets"),
        ({"calls": [9] * 9, "token_packets": 512}, "at most 4,096 are interpreted"),
        ({"calls": [{"bytes": 32}]}, "a number of tokens"),
    ],
    ids=str,
)
def test_the_cause_is_named(tree, keys, cause):
    with pytest.raises(InputError, match=cause):
        check(kernels=str(tree), **keys)


def test_a_folder_that_is_no_include_tree(tmp_path):
    with pytest.raises(InputError, match="has no flashinfer/comm/"):
        check(kernels=str(tmp_path))
    with pytest.raises(InputError, match="is not a folder"):
        check(kernels=str(tmp_path / "missing"))


@pytest.mark.parametrize("command", [api.check, api.fuzz, api.run])
def test_an_empty_name_does_not_fall_back_on_the_model(command):
    with pytest.raises(InputError, match="--kernels is empty"):
        command("lamport", kernels="")


def test_the_flag_reaches_the_cards_backend(tree):
    with pytest.raises(InputError, match="needs nvcc"):
        api.run("lamport", kernels=tree, backend="gpu")


def test_a_probe_that_is_too_large_is_reported_and_not_refused(tree):
    keys = scenario(kernels=str(tree), kernel_family="mnnvl", ranks=64)
    probes, left_out = kernel_probes(keys)
    assert probes and any("several warps: at this many ranks" in line for line in left_out)


@pytest.mark.parametrize(
    ("name", "matters"), [("flashinfer/any", True), ("beside.cuh", True), ("result.json", False)]
)
def test_the_cache_follows_every_header(tree, name, matters):
    before = _digest(tree)
    (tree / name).write_text("changed")
    assert (_digest(tree) != before) == matters
