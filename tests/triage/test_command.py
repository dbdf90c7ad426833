"""The command, its page, and input that is odd or hostile."""

import gzip
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

import pdsim
from pdsim.cli.main import main
from pdsim.importers.logs.clock import Clock
from tests.triage.lines import crash, decode_batch, failed, sglang

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def triage(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["triage", *map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    return call


def test_json_stays_valid_where_the_output_is_ascii(tmp_path):
    (log := tmp_path / "decode-é😀.log").write_text("a line\n")
    command = [sys.executable, "-m", "pdsim", "triage", log, "--json"]
    done = subprocess.run(command, capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert log.name in str(json.loads(done.stdout)["files"])


def test_a_finding_exits_with_0_and_is_stored(triage):
    done = triage(CASES / "decode-dp4-stacks", "--json", "--out", "out")
    result = json.loads(done.out)
    assert (done.status, result["category"], result["suspect"]) == (0, "blocked_peer", "DP2")
    assert {"first_error", "candidates", "collect_next"} <= set(result)
    assert json.loads(Path("out/result.json").read_text()) == result
    assert "<circle" in Path("out/report.html").read_text()


def test_the_account_starts_with_the_answer(triage):
    assert triage(CASES / "decode-dp2-tmux").out.startswith("leak: look at DP1 (decode)\n")


def test_an_earlier_report_is_not_read_as_a_log(triage):
    Path("a.log").write_text(crash(1, "TP1"))
    triage(".", "--out", ".")
    assert list(json.loads(triage(".", "--json").out)["files"]) == ["a.log"]


def test_a_logs_text_stays_text(triage):
    hostile = "<script>x</script>\x1b]0;title\x07\u202e$(reboot)"
    Path("<b>\n.log").write_text("[pod/<i>/c] " + crash(1, "TP1", f"KeyError: {hostile}"))
    Path("<u>.log").write_text(crash(1, "TP1", f"KeyError: {hostile}"))
    done = triage(".", "--out", "out")
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" in done.out
    assert not any(mark in page for mark in ("<script", "<u>", "<i>/", "\x1b", "\u202e"))
    assert not any(mark in done.out for mark in ("\x1b", "\x07", "\u202e", "\n.log"))
    assert "reboot" not in done.out.partition("collect next")[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (pickle.dumps({"entries": [1] * 9}), "torchfrtrace"),
        (b"PK\x03\x04....", "zip archive"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(triage, content, message):
    if content:
        Path("a.log").write_bytes(content)
    done = triage("a.log")
    assert done.status == 2 and "a.log" in done.err and message in done.err


def test_in_a_folder_such_a_file_is_a_note(tmp_path):
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": [1] * 9}))
    with pytest.raises(pdsim.InputError, match="no file to read"):
        pdsim.triage(tmp_path)
    (tmp_path / "a.log").write_text(crash(1, "TP1"))
    (tmp_path / "notes.txt").write_text("it hung again")
    result = pdsim.triage(tmp_path)
    assert result.suspect == "TP1"
    assert "trace_0" in result.notes[0] and "notes.txt has no line" in result.notes[1]


def test_an_archive_that_breaks_off_counts_as_far_as_it_goes(tmp_path):
    text = crash(1, "TP1") + "".join(sglang(2, "", f"{n} " * 2000) for n in range(400))
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(text.encode(), 1)[:-100])
    result = pdsim.triage(tmp_path / "a.log.gz")
    assert result.suspect == "TP1" and "cannot be read" in result.notes[0]


def test_an_empty_file_is_unknown(triage):
    Path("a.log").touch()
    done = triage("a.log", "--out", "out")
    assert done.status == 0 and done.out.startswith("unknown: no suspect")


def test_shuffled_and_cut_lines_never_break_it(tmp_path):
    from pdsim.report.html.triage import render_page
    from pdsim.report.triage import render_triage

    lines = [line for file in sorted(CASES.glob("*/*")) for line in file.read_text().splitlines()]
    draw = random.Random(1)
    for _ in range(20):
        starts = [draw.randrange(len(lines)) for _ in range(8)]
        picked = [line for start in starts for line in lines[start : start + 12]]
        cut = [line[: draw.randrange(300)] if draw.random() < 0.2 else line for line in picked]
        (tmp_path / "a.log").write_text("\n".join(cut))
        result = pdsim.triage(tmp_path / "a.log")
        assert result.category in render_triage(result)
    assert result.category in render_page(result)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak(lines):
        with open(tmp_path / "a.log", "w") as file:
            for n in range(lines):
                file.write(decode_batch(n) + failed(n, "TP0", "Decode transfer", "lost", room=n))
        tracemalloc.start()
        pdsim.triage(tmp_path / "a.log")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    peak(1)
    assert peak(24_000) < 1.1 * peak(8_000)


def test_times_without_a_year_join_those_with_one():
    clock = Clock()
    start_s = clock.seconds("12-31 23:59:59")
    assert clock.seconds("2027-01-01 00:00:01") == start_s + 2
    assert clock.seconds("101 00:00:02") == clock.seconds("Jan  1 00:00:02") == start_s + 3
    assert clock.seconds("2026-13-45 00:00:00") is None
