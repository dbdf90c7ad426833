"""Tells a trace's format from its content, and starts a pass over it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.core.text import open_text
from pdsim.importers.traces.formats import BadLine, Reading, bounded_lines
from pdsim.importers.traces.records import json_lines, json_stream, read_records
from pdsim.importers.traces.table import read_table
from pdsim.scenario.workload_schema import WorkloadKeys

_DEFAULTS = WorkloadKeys()
_HEAD_CHARACTERS = 2**16
_COMMENT = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_JSON_LINES = re.compile(r"\{.*\},?[ \t]*(\n|$)")
_JSON = re.compile(r"\{|\[\s*[{\]]")


@contextmanager
def open_reading(path: Path, keys: WorkloadKeys = _DEFAULTS) -> Iterator[Reading]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path}: a trace is read twice, so it must be a file; gzip is fine")
    with open_text(path) as file:
        head = _COMMENT.sub("", file.read(_HEAD_CHARACTERS)).lstrip()
        file.seek(0)
        try:
            if head.startswith("```"):
                raise InputError(f"{path}: remove the Markdown fence around the trace")
            if _JSON_LINES.match(head):
                yield read_records(json_lines(bounded_lines(file)), keys)
            elif _JSON.match(head):
                yield read_records(json_stream(file), keys)
            else:
                yield read_table(bounded_lines(file), keys)
        except BadLine as error:
            raise InputError(f"{path}:{error.line}: {error.problem}") from None
