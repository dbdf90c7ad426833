"""The trace formats, and the row that they all come down to."""

import re
from collections.abc import Iterator
from typing import TextIO

from msgspec import Struct

from pdsim.core.limits import MAX_LINE_CHARACTERS
from pdsim.importers.traces.times import Times


class Format(Struct, frozen=True):
    name: str
    time: str
    input: str
    output: str
    time_unit_ns: int | None  # of a time given as a number; None where dates are the rule
    block_size: int = 0


MOONCAKE = Format("Mooncake", "timestamp", "input_length", "output_length", 10**6, 512)
BAILIAN = Format("Qwen Bailian", "timestamp", "input_length", "output_length", 10**9, 16)
TABLE_FORMATS = (
    Format("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    Format("BurstGPT", "Timestamp", "Request tokens", "Response tokens", 10**9),
    Format("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", 10**9),
)


class Row(Struct, gc=False):
    time_ns: int  # from any origin; 0 throughout a file that has no times
    input_tokens: int
    output_tokens: int
    blocks: list[int | str] | None = None


class Reading(Struct):
    """One pass over a file."""

    format: Format
    times: Times | None  # None if it has none
    rows: Iterator[Row]


class BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem


def row_fix(error: ValueError) -> str:
    """The advice to add, unless the cause came with its own."""
    return "" if "; " in str(error) else "; mend or remove the row"


def folded(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).lower()


def bounded_lines(file: TextIO) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise BadLine(number, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield line
