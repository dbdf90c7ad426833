import json
import re
import shlex
from pathlib import Path

import pytest

from pdsim.cli.main import main
from pdsim.scenario.protocol import PROTOCOL_KINDS

DOCS = Path(__file__).parents[2] / "docs"
SAVED = Path(__file__).parent / "samples" / "counterexample-v1.yaml"


@pytest.fixture
def pdsim(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(arguments))
        captured = capsys.readouterr()
        return exit.value.code, captured.out or captured.err

    return call


def test_a_pass_saves_nothing(pdsim):
    status, text = pdsim("check", "lamport", "--json")
    result = json.loads(text)
    assert (status, result["verdict"], result["finding"]) == (0, "ok", None)
    assert result["counterexample"] is None and result["states"] > 0
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["lamport-two-buffers", "lamport-torn-packet", "mailbox"])
def test_run_replays_the_saved_counterexample(pdsim, name):
    status, text = pdsim("check", name, "--json", "--out", "out")
    checked = json.loads(text)
    assert status == 1 and checked == json.loads(Path("out/result.json").read_text())
    status, text = pdsim("run", checked["counterexample"], "--json")
    assert status == 1 and json.loads(text)["finding"] == checked["finding"]


def test_a_different_counterexample_gets_a_new_file(pdsim):
    for ranks in 2, 2, 3:
        pdsim("check", "review-no-device-sync", "--set", f"ranks={ranks}")
    assert len(list(Path("counterexamples").iterdir())) == 2


def test_steps_stand_in_their_ranks_columns(pdsim, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    header, *rows = pdsim("check", "mailbox")[1].splitlines()
    assert rows[0].index("post the data") == header.index("rank 0")
    assert rows[2].index("poll the flag") == header.index("rank 1")


def test_exit_statuses(pdsim):
    assert pdsim("check", "lamport", "--set", "max_states=5")[0] == 3
    for arguments in ("check", "quickstart"), ("run", "lamport", "--backend", "cpu"):
        assert pdsim(*arguments)[0] == 2


def test_a_counterexample_of_format_1_still_replays(pdsim):
    result = json.loads(pdsim("run", str(SAVED), "--json")[1])
    assert (result["verdict"], result["notes"]) == ("corruption", [])


def test_the_manual_names_every_key():
    page = (DOCS / "protocols.md").read_text() + (DOCS / "protocol-writing.md").read_text()
    keys = {key for kind in PROTOCOL_KINDS.values() for key in kind.__struct_fields__}
    assert [key for key in keys if f"`{key}`" not in page and f"\n{key}:" not in page] == []


@pytest.mark.slow
def test_the_manuals_commands_give_the_verdicts_beside_them(pdsim):
    (block,) = re.findall(r"```sh\n(.*?)```", (DOCS / "protocols.md").read_text(), re.DOTALL)
    for line in block.splitlines():
        text = pdsim(*shlex.split(line, comments=True)[1:], "--json")[1]
        assert json.loads(text)["verdict"] == re.search(r"# (\w+)", line)[1], line


def test_the_manuals_protocol_is_found_wrong(pdsim):
    page = (DOCS / "protocol-writing.md").read_text()
    for language, file in ("python", "mine.py"), ("yaml", "mine.yaml"):
        Path(file).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    status, text = pdsim("check", "mine.yaml")
    assert status == 1 and "the flag overtook the data" in text
