"""The ten reconstructed hangs, as given and as they might otherwise be pasted."""

import gzip
import json
import re
import shlex
from pathlib import Path

import pytest

import pdsim
from pdsim.importers.logs.prefixes import bare

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())["cases"]
each_case = pytest.mark.parametrize("name", EXPECTED)


def answer(result):
    return result.category, result.suspect


def expected(name):
    return EXPECTED[name]["category"], EXPECTED[name]["suspect"]


def rewritten(name, folder, change):
    """Under names that say nothing, since no rule may rest on a file's name."""
    for index, file in enumerate(sorted((CASES / name).iterdir())):
        text = change(file.read_text())
        (folder / f"{index}.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


@each_case
def test_a_case_gets_its_category_its_suspect_and_its_scenario(name):
    result = pdsim.triage(CASES / name)
    assert answer(result) == expected(name)
    assert result.engine == EXPECTED[name]["engine"]
    related = EXPECTED[name]["related_scenario"]
    assert related is None or related in [candidate.name for candidate in result.candidates]
    assert result.collect_next
    for quote in result.evidence:
        assert quote.text.strip() in Path(quote.file).read_text().splitlines()[quote.line - 1]


def prefixed(prefix):
    def change(text):
        lines = map(bare, text.splitlines())
        return "".join(f"{prefix.format(n=n)}{line}\n" for n, line in enumerate(lines))

    return change


CHANGES = {
    "journald": prefixed("Mar 09 03:12:40 gpu-7 python3[411]: "),
    "cri": prefixed("2026-03-09T03:12:40.{n:09}Z stderr F "),
    "quoted": prefixed("> "),
    "k9s": lambda text: "".join(f"│ {bare(line):400} │\n" for line in text.splitlines()),
    "docker json": lambda text: "".join(
        json.dumps({"log": bare(line) + "\n"}) + "\n" for line in text.splitlines()
    ),
    "no indentation": lambda text: "".join(bare(line).strip() + "\n" for line in text.splitlines()),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "pids and milliseconds": lambda text: re.sub(
        r"(\[20[\d-]+ [\d:]+)((?: [A-Z]+(\d))+)\]", r"\1.250\2 PID70\3]", text
    ),
}


@each_case
@pytest.mark.parametrize("change", CHANGES)
def test_another_way_of_pasting_changes_nothing(name, change, tmp_path):
    assert answer(pdsim.triage(rewritten(name, tmp_path, CHANGES[change]))) == expected(name)


def test_a_prefix_of_an_unknown_kind_is_learnt(tmp_path):
    folder = rewritten("decode-dp2-tmux", tmp_path, prefixed("<job 77 line {n}> "))
    assert answer(pdsim.triage(folder)) == ("leak", "DP1")


@pytest.mark.parametrize(
    ("name", "one", "other", "suspect"),
    [
        ("decode-dp4-stacks", "P2", "P0", "DP0"),
        ("decode-two-nodes-ray", "P1", "P3", "DP3"),
        ("prefill-decode-sessions", "TP2", "TP1", "TP1"),
        ("prefill-node0-only", "192.0.2.62", "2001:db8::7", "2001:db8::7"),
    ],
)
def test_the_suspect_follows_the_evidence(name, one, other, suspect, tmp_path):
    def swap(text):
        return other.join(part.replace(other, one) for part in text.split(one))

    assert pdsim.triage(rewritten(name, tmp_path, swap)).suspect == suspect


def test_the_first_error_is_the_earliest_and_not_the_first_printed():
    result = pdsim.triage(CASES / "decode-two-nodes-ray")
    assert result.first_error.text == "TypeError: 'NoneType' object is not iterable"
    assert result.first_error.time == "05-04 10:02:19"
    assert [echo.count for echo in result.echoes if "closed by peer" in echo.text] == [2]


def test_the_two_sides_are_joined_by_room():
    result = pdsim.triage(CASES / "prefill-decode-sessions")
    assert (result.first_error.line, result.first_error.time) == (2, "04-22 08:30:09")
    room = result.rooms[0]
    assert room.room == "5437898123601484019"
    assert room.reports[0].who == "prefill TP2"
    assert "decode TP2" in [report.who for report in room.reports]


def test_who_waits_for_whom():
    (wait,) = pdsim.triage(CASES / "decode-dp4-stacks").waits
    assert wait.waiters == ["decode DP0 TP0", "decode DP1 TP1", "decode DP3 TP3"]
    assert wait.waits_for == ["decode DP2 TP2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["related_scenario"]])
def test_the_related_incident_is_found_on_the_cases_layout(name):
    related = EXPECTED[name]["related_scenario"]
    (candidate,) = (c for c in pdsim.triage(CASES / name).candidates if c.name == related)
    _, verb, scenario, *flags = shlex.split(candidate.command)
    assert verb == "fuzz"
    assert pdsim.fuzz(scenario, flags[1::2]).findings
