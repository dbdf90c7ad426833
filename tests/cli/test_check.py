import json
from pathlib import Path

import pytest

from pdsim.scenario.protocol import PROTOCOL_KINDS

DOCS = Path(__file__).parents[2] / "docs"
SAVED = Path(__file__).parent / "samples" / "counterexample-v1.yaml"


def test_a_pass_saves_nothing(pdsim):
    done = pdsim("check", "lamport", "--json")
    result = json.loads(done.out)
    assert (done.status, result["verdict"], result["finding"]) == (0, "ok", None)
    assert result["counterexample"] is None and result["states"] > 0
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["lamport-two-buffers", "lamport-torn-packet", "mailbox"])
def test_run_replays_the_saved_counterexample(pdsim, name):
    done = pdsim("check", name, "--json", "--out", "out")
    checked = json.loads(done.out)
    assert done.status == 1 and checked == json.loads(Path("out/result.json").read_text())
    done = pdsim("run", checked["counterexample"], "--json")
    assert done.status == 1 and json.loads(done.out)["finding"] == checked["finding"]


def test_a_different_counterexample_gets_a_new_file(pdsim):
    for ranks in 2, 2, 3:
        pdsim("check", "review-no-device-sync", "--set", f"ranks={ranks}")
    assert len(list(Path("counterexamples").iterdir())) == 2


def test_a_counterexample_that_cannot_be_saved_is_printed(pdsim):
    Path("counterexamples").touch()
    done = pdsim("check", "mailbox")
    Path("copied.yaml").write_text(done.err.partition("It would have held:")[2])
    assert (done.status, pdsim("run", "copied.yaml").status) == (2, 1)


def test_steps_stand_in_their_ranks_columns(pdsim, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    header, *rows = pdsim("check", "mailbox").out.splitlines()
    assert rows[0].index("post the data") == header.index("rank 0")
    assert rows[2].index("poll the flag") == header.index("rank 1")


def test_exit_statuses(pdsim):
    assert pdsim("check", "lamport", "--set", "max_states=5").status == 3
    for arguments in ("check", "quickstart"), ("run", "lamport", "--backend", "cpu"):
        assert pdsim(*arguments).status == 2


def test_a_counterexample_of_format_1_still_replays(pdsim):
    result = json.loads(pdsim("run", str(SAVED), "--json").out)
    assert (result["verdict"], result["notes"]) == ("corruption", [])


def test_the_manual_names_every_key():
    page = (DOCS / "protocols.md").read_text() + (DOCS / "protocol-writing.md").read_text()
    keys = {key for kind in PROTOCOL_KINDS.values() for key in kind.__struct_fields__}
    assert [key for key in keys if f"`{key}`" not in page and f"\n{key}:" not in page] == []
