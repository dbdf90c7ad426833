"""SGLang's environments. A test is skipped without the one that it needs."""

import ast
from pathlib import Path

import pytest
from pdsim_backends.engines.environment import find_python
from pdsim_backends.engines.sglang.adapter import ADAPTER
from pdsim_backends.engines.sglang.profile import MODELLED_RELEASES

from pdsim.core.errors import InputError

CURRENT = "reference"  # any scheduler that models no release gets the newest
RELEASES = {**MODELLED_RELEASES, CURRENT: ADAPTER.releases[0]}


def _python(release):
    try:
        return find_python(ADAPTER, None, release)
    except InputError:
        return None


PYTHONS = {scheduler: _python(release) for scheduler, release in RELEASES.items()}


def needs(scheduler):
    reason = f"run `pdsim setup sglang=={RELEASES[scheduler]}`"
    return pytest.mark.skipif(not PYTHONS[scheduler], reason=reason)


def _each(schedulers):
    cases = [pytest.param(each, marks=needs(each), id=RELEASES[each]) for each in schedulers]
    return pytest.mark.parametrize("scheduler", cases)


needs_old, needs_new, needs_current = map(needs, RELEASES)
each_release, each_modelled_release = _each(RELEASES), _each(MODELLED_RELEASES)


def with_statements(folder, edits):
    """A tree of links to the newest SGLang, in which each `(file, function, code)` runs first."""
    [package] = Path(PYTHONS[CURRENT]).parents[1].glob("lib/*/site-packages/sglang")
    (folder / "sglang").symlink_to(package)
    for file, function, code in edits:
        path = folder / "sglang"
        for part in Path(file).parts:
            if path.is_symlink():
                children = [each for each in path.resolve().iterdir() if each.name != "__pycache__"]
                path.unlink()
                path.mkdir()
                for child in children:
                    (path / child.name).symlink_to(child)
            path /= part
        tree = ast.parse(path.read_text())
        [found] = [node for node in ast.walk(tree) if getattr(node, "name", "") == function]
        found.body[:0] = ast.parse(code).body
        path.unlink()  # or the installation would be written to
        path.write_text(ast.unparse(tree))
    return folder
