"""The manual's tables say what the engine declares."""

import re
from pathlib import Path

from pdsim.core.queues import PULL, PUSH

DOCS = Path(__file__).parents[2] / "docs"


def test_the_life_of_a_request_is_the_declared_one():
    rows = []
    for queue in PUSH.queues:
        onward = ", ".join(f"`{name.partition('.')[2]}`" for name in queue.leads_to)
        stage = "".join(f"`{each.name}`" for each in PUSH.stages if each.ends_in == queue.name)
        rows.append(f"| `{queue.name}` | {queue.meaning} | {onward} | {stage} |")
    page = (DOCS / "architecture.md").read_text()
    assert re.findall(r"(?m)^\| `(?:prefill|decode)\..*", page) == rows


def test_every_rare_state_is_explained():
    section = (DOCS / "fuzzing.md").read_text().partition("## Rare states")[2].partition("\n## ")[0]
    names = re.findall(r"`([\w.]+)`", "".join(re.findall(r"(?m)^\|[^|]*", section)))
    assert sorted(names) == list(PUSH.rare_states)


def test_every_rare_state_of_pull_is_explained():
    section = (DOCS / "pull.md").read_text().partition("## Searching")[2]
    names = re.findall(r"`([\w.]+)`", "".join(re.findall(r"(?m)^\|[^|]*", section)))
    assert set(names) == set(PULL.rare_states) - set(PUSH.rare_states)
