"""result.json and requests.csv."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pdsim.core.errors import InputError
from pdsim.core.files import atomic_writer, together, write_atomic
from pdsim.core.keys import ROLES
from pdsim.core.life_cycle import Stage
from pdsim.core.problems import shown
from pdsim.core.result import RequestRecord, Result, Run
from pdsim.report.text import csv_text
from pdsim.scenario.convert import convert
from pdsim.scenario.document import read_document

RESULT_FILE, REQUESTS_FILE, REPORT_FILE = RUN_FILES = ("result.json", "requests.csv", "report.html")
REPORTED_FILES = (RESULT_FILE, REPORT_FILE)

# Scripts read these by name and by position: a life cycle's stages follow, and then any new one.
_COLUMNS = (
    "id",
    "sample",
    "outcome",
    "reason",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "retractions",
    "prefill_replica",
    "decode_replica",
    "arrived_s",
    "ttft_ms",
    "tpot_ms",
    "e2e_latency_ms",
)


def to_json(result: object) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode() + "\n"


def write_result(folder: Path, result: object) -> None:
    write_atomic(folder / RESULT_FILE, to_json(result))


def write_run(folder: Path, run: Run) -> None:
    """Both files are written out before either replaces an earlier run's."""
    with together():
        write_result(folder, run.result)
        with atomic_writer(folder / REQUESTS_FILE) as rows:
            writer = csv.writer(rows, lineterminator="\n")
            stages = run.life_cycle.stages
            writer.writerow([*_COLUMNS, *(f"{stage.name}_ms" for stage in stages)])
            writer.writerows(_row(record, stages) for record in run.requests)


def read_result(path: str | os.PathLike[str]) -> Result:
    """A serving run's stored result, from its result.json or the folder that holds it."""
    file = Path(path, RESULT_FILE) if os.path.isdir(path) else Path(path)
    document = read_document(file)
    schema = document.data.get("schema")
    if schema != 1:
        raise InputError(
            f"{file}: its schema is {shown(schema)}, and this pdsim reads results of schema 1"
        )
    with document.locating():
        return convert(document.data, Result)


def _row(record: RequestRecord, stages: Sequence[Stage]) -> list[object]:
    first_ns, last_ns = record.first_token_ns, record.last_token_ns
    is_complete = record.outcome == "completed"
    return [
        record.id,
        record.sample,
        record.outcome,
        csv_text(record.reason),
        record.input_tokens,
        record.output_tokens,
        record.cached_tokens,
        record.retractions,
        "" if record.prefill_replica < 0 else record.prefill_replica,
        "" if record.decode_replica < 0 else record.decode_replica,
        f"{record.arrived_ns / 1e9:.9f}",
        _ms(record.arrived_ns, first_ns),
        _ms(first_ns, last_ns, record.output_tokens - 1) if is_complete else "",
        _ms(record.arrived_ns, last_ns) if is_complete else "",
        *_stage_cells(record, stages),
    ]


def _stage_cells(record: RequestRecord, stages: Sequence[Stage]) -> list[str]:
    cells, starts_ns = [], dict.fromkeys(ROLES, record.arrived_ns)
    for stage, end_ns in zip(stages, record.stage_ends_ns or [-1] * len(stages), strict=True):
        cells.append(_ms(starts_ns[stage.role], end_ns))
        starts_ns[stage.role] = end_ns
    return cells


def _ms(start_ns: int, end_ns: int, steps: int = 1) -> str:
    """Empty if it never happened."""
    if start_ns < 0 or end_ns < 0 or steps < 1:
        return ""
    return f"{(end_ns - start_ns) / steps / 1e6:.6f}"
