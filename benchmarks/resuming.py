"""Keeps a long benchmark's rows in a file. A row counts only for the code that it came from."""

import json
from pathlib import Path

from pdsim.study.sweep.journal import source_stamp


def stored_rows(path: Path | None, setting: str = "") -> list[dict]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return [row for row in map(json.loads, lines) if row["run"] == [source_stamp(), setting]]


def store_row(path: Path | None, row: dict, setting: str = "") -> None:
    if path:
        with path.open("a") as file:
            print(json.dumps(row | {"run": [source_stamp(), setting]}), file=file)
