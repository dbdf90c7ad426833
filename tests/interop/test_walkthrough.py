"""The second part of the walk-through, which needs SGLang."""

import shlex

import pytest

import pdsim
from tests.docs.pages import steps_of
from tests.docs.test_manual import ROOT, follow
from tests.interop.releases import needs_current

pytestmark = [pytest.mark.interop, needs_current]


def test_a_pasted_log_leads_to_a_confirmed_bug(tmp_path):
    part = (ROOT / "docs/walkthrough.md").read_text().partition("\n# From a log")[2]
    follow(steps := steps_of(part, left_out={}), tmp_path)
    offered = pdsim.triage(tmp_path / "pasted.log").candidates[0].command
    assert shlex.join(shlex.split(steps[-1].line)).startswith(offered)
    assert "stall" in (tmp_path / "test_denied.py").read_text()
