import csv
import json
from pathlib import Path

import msgspec
import pytest

from pdsim.core.errors import InputError
from pdsim.core.result import RequestRecord, Result, Run
from pdsim.protocols.results import CheckResult
from pdsim.report.store import read_result, to_json, write_run
from pdsim.search.results import FuzzResult
from pdsim.study.sweep.result import SweepResult

STORED = Path(__file__).with_name("stored")
RESULT = read_result(STORED / "result-v1.json")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("result", Result), ("fuzz", FuzzResult), ("check", CheckResult), ("sweep", SweepResult)],
)
def test_a_stored_version_1_result_keeps_every_key(name, kind):
    text = (STORED / f"{name}-v1.json").read_text()
    stored, written = json.loads(text), json.loads(to_json(msgspec.json.decode(text, type=kind)))
    assert stored["schema"] == 1 and keys_of(stored) <= keys_of(written)


def keys_of(value, above=()):
    """Each with its value, however deep."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {above}.union(*(keys_of(item, (*above, key)) for key, item in items))
    return {(*above, value)}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"schema": 2}, "its schema is 2"), ({"completed": "x"}, r"result\.json:1: completed")],
)
def test_another_file_is_refused(tmp_path, change, message):
    (tmp_path / "result.json").write_text(json.dumps(json.loads(to_json(RESULT)) | change))
    with pytest.raises(InputError, match=message):
        read_result(tmp_path)


def test_rows_keep_their_columns_and_their_text(tmp_path):
    ms = 10**6
    done = RequestRecord(0, 0, 9, 1000 * ms, "completed", "", 3, 4, 0, 1010 * ms, 1016 * ms, 0, 1)
    done.stage_ends_ns = [(1000 + end) * ms for end in (1, 3, 4, 8, 9, 1, 2, 9, 10)]
    failed = RequestRecord(1, 0, 9, 0, "failed", '=1+1,"é"\n\x1b')
    write_run(tmp_path, Run(RESULT, [done, failed]))
    with open(tmp_path / "requests.csv", encoding="utf-8") as file:
        header, first, second = csv.reader(file)
    stored_header = (STORED / "requests-v1.csv").read_text().splitlines()[0].split(",")
    assert header[: len(stored_header)] == stored_header
    assert [float(cell) for cell in first[10:]] == [1, 10, 3, 16, 1, 2, 1, 4, 1, 1, 1, 7, 1]
    assert second[3] == '\'=1+1,"é"\n\\x1b'
    assert set(second[11:]) == {""}
