"""Reads the table that both benchmarks print when they end."""

import re
from typing import Any

from pdsim.scenario.document import plain_scalar

HEADING = re.compile(r"= ?Serving Benchmark Result ?=", re.IGNORECASE)

_KEYS = {
    "successful requests": "completed",
    "benchmark duration": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "output token throughput": "output_throughput",
    "traffic request rate": "request_rate",
    "request rate configured": "request_rate",
    "max request concurrency": "max_concurrency",
    "maximum request concurrency": "max_concurrency",
    "accept length": "accept_length",
}
_LABELS = "|".join((*_KEYS, "(?:mean|median|p99) (?:ttft|tpot|itl|e2el|e2e latency)"))
_ROW = re.compile(
    rf"\b(?<!peak )(?P<label>{_LABELS})(?: \((?:s|ms|rps|tok/s)\))?:"
    r"\s+(?P<value>[\d.]+|inf|trace)\s*$"
)
_END = re.compile(r"={20,}")


def table_records(text: str) -> list[tuple[int, dict[str, Any]]]:
    """Under the names of the saved file. A line may have a log collector's prefix."""
    tables: list[tuple[int, dict[str, Any]]] = []
    is_open = False
    for number, line in enumerate(text.lower().split("\n"), 1):
        if HEADING.search(line):
            tables.append((number, {}))
            is_open = True
        elif _END.search(line):
            is_open = False
        elif is_open and (row := _ROW.search(line)):
            name = _KEYS.get(row["label"]) or row["label"].replace(" ", "_") + "_ms"
            tables[-1][1][name] = plain_scalar(row["value"])
    return tables
