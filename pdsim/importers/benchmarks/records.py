"""Reads the result files of SGLang's benchmarks, which gain a JSON object with every run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdsim.core.errors import InputError
from pdsim.importers.traces.formats import BadLine
from pdsim.importers.traces.records import json_values


def json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object and its first line."""
    try:
        for line, record in json_values(iter([text]), 1):
            if not isinstance(record, dict):
                raise BadLine(line, "not an object")
            yield line, record
    except BadLine as error:
        raise InputError(
            f"{path}:{error.line}: not a whole JSON object; if a run was cut short, remove its line"
        ) from None
