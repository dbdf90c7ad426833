"""Reads the result files of SGLang's benchmarks, which gain a JSON object with every run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdsim.core.errors import InputError

_BETWEEN = re.compile(r"[\s,\[\]]*")  # a list of objects reads the same


def json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object and its first line. Python's own reader takes the `Infinity` that they hold."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}:{line}: not a whole JSON object; if a run was cut short, remove its line"
            )
        yield line, record
