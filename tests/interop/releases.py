"""SGLang's environments. A test is skipped without the one that it needs."""

from pathlib import Path

import pytest
from pdsim_backends.engines.environment import find_python
from pdsim_backends.engines.sglang.adapter import ADAPTER
from pdsim_backends.engines.sglang.profile import MODELLED_RELEASES

from benchmarks.live_bugs import edited_tree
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
    return edited_tree(package, folder, edits)
