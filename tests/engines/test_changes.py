import subprocess
import sys
from textwrap import dedent

import pytest

from pdsim import InputError
from pdsim.search.gate.changes import Line, compare

BASE = '''\
"""A module."""
LIMIT = 3


def free(request, pool):
    """Gives its blocks back."""
    if request.is_done:
        pool.remove(request)
        pool.wake()
    else:
        pool.keep(request)
    return pool
'''


@pytest.fixture
def changes_of(tmp_path):
    def changes(old="", new="", **files):
        for tree, text in (("base", BASE), ("branch", BASE.replace(old, new))):
            (tmp_path / tree / "engine").mkdir(parents=True)
            (tmp_path / tree / "engine/core.py").write_text(text)
        for name, texts in files.items():
            for tree, text in zip(("base", "branch"), texts, strict=True):
                if text is not None:
                    (tmp_path / tree / "engine" / name.replace("_", ".")).write_text(text)
        return compare(tmp_path / "branch/engine", tmp_path / "base/engine")

    return changes


def ours(number, file="core.py"):
    return Line(file, number, False)


def theirs(number):
    return Line("core.py", number, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Gives its blocks back", "Frees"),
        ("LIMIT", "from __future__ import annotations\nif TYPE_CHECKING:\n    import os\nLIMIT"),
        ("pool.wake()", "pool.wake()  # so that others may run"),
        ("pool.keep(request)", "pool.keep(\n            request,\n        )"),
    ],
)
def test_words_and_layout_are_no_change(changes_of, old, new):
    changes = changes_of(old, new)
    assert changes.watched(False) == changes.watched(True) == {}
    assert changes.were_tested_by(set())


def test_a_deleted_line_counts_as_run_when_the_base_runs_it(changes_of):
    changes = changes_of("        pool.wake()\n", "")
    assert changes.called == {theirs(9)} and changes.differs_unseen
    assert changes.not_run(set()) == ["engine/core.py:9 of the base"]
    assert not changes.were_tested_by(set())
    assert changes.were_tested_by({theirs(9)})


def test_a_changed_condition_steers_towards_what_it_decides(changes_of):
    changes = changes_of("request.is_done", "False")
    assert changes.called == {ours(7)}
    assert {theirs(8), theirs(11)} <= changes.governed
    assert not changes.were_tested_by({theirs(8)})


def test_moving_a_line_into_a_block_is_a_change(changes_of):
    assert changes_of("    return pool", "        return pool").called == {ours(12)}


def test_a_constant_that_ran_does_not_vouch_for_a_function(changes_of):
    changes = changes_of("= 3", "= 4", other_py=(None, "def helper():\n    return 1\n"))
    assert changes.imported == {ours(2)}
    assert not changes.were_tested_by({ours(2)})
    assert changes.not_run({ours(2)}) == ["engine/other.py:1-2"]


def test_a_changed_kernel_is_never_taken_for_tested(changes_of):
    changes = changes_of(kernel_cu=("a", "b"), built_so=("a", None))
    assert changes.not_run(set()) == ["engine/kernel.cu, which is not Python"]
    assert not changes.were_tested_by(set())


def test_a_syntax_error_is_bad_input(changes_of):
    with pytest.raises(InputError, match=r"core\.py is not valid Python"):
        changes_of("return pool", "return pool)")


def test_watched_statements_tell_when_they_run(changes_of, tmp_path):
    changes_of()
    program = """
        import sys, types
        from pathlib import Path
        from pdsim_backends.engines.inside.lines import LineWatch

        sys.path.insert(0, sys.argv[1])
        watch = LineWatch(Path(sys.argv[1], "engine"), {"core.py": [2, 5, 9, 11]})
        from engine import core
        print(watch.ran)
        watch.start(lambda: 7)
        core.free(types.SimpleNamespace(is_done=False), types.SimpleNamespace(keep=id))
        print(watch.ran, core.free.__doc__)
    """
    command = [sys.executable, "-c", dedent(program), tmp_path / "base"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.splitlines() == [
        "{'core.py:2': [0]}",
        "{'core.py:5': [7], 'core.py:11': [7]} Gives its blocks back.",
    ]
    assert not list(tmp_path.rglob("*.pyc"))  # or a later import would have the marks
