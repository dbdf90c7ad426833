"""Follows each page of the manual in an empty folder, and its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import Command, File, steps_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def with_marks(page):
    steps = steps_of(page.read_text())
    lines = "\n".join(step.line for step in steps if isinstance(step, Command))
    patterns = {"real": r"--backend cpu", "slow": r"pdsim (fuzz|sweep) "}
    marks = [getattr(pytest.mark, name) for name in patterns if re.search(patterns[name], lines)]
    return [pytest.param(steps, id=page.name, marks=marks)] if lines else []


def follow(steps, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in steps:
        if isinstance(step, File):
            with open(folder / step.name, "a" if step.is_continued else "w") as file:
                file.write(step.text)
            continue
        done = subprocess.run(
            ["bash", "-c", step.line.replace(".venv/bin/", "")],
            cwd=folder,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=200,
        )
        shown = f"{step.line}\n{done.stdout}{done.stderr}"
        assert done.returncode == step.status, shown
        assert not step.verdict or re.search(f"(?m)^(verdict: )?{step.verdict}", done.stdout), shown


@pytest.mark.parametrize("steps", [case for page in PAGES for case in with_marks(page)])
def test_the_commands_do_what_the_page_says(steps, tmp_path):
    follow(steps, tmp_path)


@pytest.mark.parametrize("line", ["false", "true  # exits with 1", "echo ok  # leak"])
def test_a_command_that_does_otherwise_fails(line, tmp_path):
    with pytest.raises(AssertionError):
        follow(steps_of(f"```sh\n{line}\n```"), tmp_path)


def test_what_is_left_out():
    block = "```sh\npip install x\na \\\nb\nc  # needs a download\nd\n```\n"
    assert steps_of(block + "```console\ne\n```\n```sh\nf\n```") == [Command("a b"), Command("f")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(link)] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
