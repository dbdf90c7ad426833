import pytest

from pdsim.core.errors import InputError
from tests.protocols.cases import check, verdict

PATCHES = """
from pdsim.protocols.lamport import Lamport

class NeverClear(Lamport):
    def clear(self, block, buffer, slots):
        yield from ()

class ClearAfterAll(NeverClear):
    clear = Lamport.clear

class AlsoNeverClear(Lamport):
    def clear(self, block, buffer, slots):
        yield from ()

class NoFill(Lamport):
    def fill_pattern(self):
        return None

class OnlyTwoShot(Lamport):
    def two_shot(self, block):
        yield from ()

class BothKernels(OnlyTwoShot):
    def one_shot(self, block):
        yield from super().one_shot(block)
"""


@pytest.fixture
def patched(tmp_path):
    (tmp_path / "mine.py").write_text(PATCHES)
    return lambda *names, **keys: verdict(
        patches=[f"{tmp_path}/mine.py:{n}" for n in names], **keys
    )


def test_a_patch_changes_the_verdict(patched):
    assert patched("NeverClear") == "corruption"
    assert patched("NeverClear", buffers=4) == "ok"


def test_patches_combine(patched):
    assert patched("NeverClear", "NoFill", buffers=4) == "corruption"
    assert patched("NeverClear", "ClearAfterAll") == patched("ClearAfterAll", "NeverClear") == "ok"


@pytest.mark.parametrize(
    ("name", "expected"), [("OnlyTwoShot", "inconclusive"), ("BothKernels", "ok")]
)
def test_a_piece_that_never_ran_is_named(patched, tmp_path, name, expected):
    result = check(patches=[f"{tmp_path}/mine.py:{name}"])
    assert result.verdict == expected
    assert [line.split()[0] for line in result.not_exercised] == ["OnlyTwoShot.two_shot"]


def test_two_patches_of_one_method_are_refused(patched):
    with pytest.raises(InputError, match="both replace `clear`"):
        patched("NeverClear", "AlsoNeverClear")


def test_a_patch_of_another_protocol_is_refused(patched):
    with pytest.raises(InputError, match="no subclass of SignalPad named 'NoFill'"):
        patched("NoFill", algorithm="signal-pad-one-shot")


def test_a_file_that_does_not_load_is_named_with_its_line(tmp_path):
    (tmp_path / "bad.py").write_text("\nimport nothing_of_the_kind\n")
    with pytest.raises(InputError, match=r"bad\.py:2"):
        verdict(patches=[f"{tmp_path}/bad.py:Name"])
