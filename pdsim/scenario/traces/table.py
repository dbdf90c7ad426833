"""The CSV formats: Azure, BurstGPT and Vidur."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter

from msgspec import Struct

from pdsim.scenario.limits import MAX_LINE_CHARACTERS
from pdsim.scenario.problems import closest, shown
from pdsim.scenario.traces.formats import (
    TABLE_FORMATS,
    BadLine,
    Format,
    Reading,
    Row,
    folded,
)
from pdsim.scenario.traces.numbers import Numbers
from pdsim.scenario.traces.times import Times
from pdsim.scenario.workload_schema import DateOrder

_DELIMITERS = ",;\t| "
_MAX_TITLE_LINES = 100
_SAMPLE_ROWS = 1000  # read first, to learn the file's decimal mark and order of day and month

Cells = tuple[int, Sequence[str]]  # a row's line number, and the cells that are read


class Header(Struct):
    line: int
    delimiter: str
    names: list[str]  # folded
    format: Format

    def column(self, name: str) -> int | None:
        if self.names.count(folded(name)) > 1:
            raise BadLine(self.line, f"two columns are named {name}; remove one")
        return self.names.index(folded(name)) if folded(name) in self.names else None


def read_table(lines: Iterator[str], date_order: DateOrder | None) -> Reading:
    header = _find_header(lines)
    format = header.format
    # Semicolons go with decimal commas, so there a point may be a thousands separator.
    numbers = Numbers(usual_mark=None if header.delimiter == ";" else ".")
    times = Times(format.time_unit_ns, numbers, date_order)
    parsers: dict[str, Callable[[str], int]] = {
        format.time: times.nanoseconds,
        format.input: numbers.tokens,
        format.output: numbers.tokens,
    }
    columns = {name: index for name in parsers if (index := header.column(name)) is not None}
    parsers = {name: parsers[name] for name in columns}
    cells = _cells(lines, header, list(columns.values()))
    sample = list(islice(cells, _SAMPLE_ROWS))
    for _, row in sample:
        for parse, cell in zip(parsers.values(), row, strict=True):
            with suppress(ValueError):
                parse(cell)
    times.forget_guesses()
    return Reading(format, format.time in columns, _rows(chain(sample, cells), parsers))


def _rows(cells: Iterator[Cells], parsers: dict[str, Callable[[str], int]]) -> Iterator[Row]:
    columns = list(enumerate(parsers.items()))
    for line, row in cells:
        values = [0]  # the time, if there is no column for it
        for index, (name, parse) in columns:
            try:
                values.append(parse(row[index]))
            except ValueError as error:
                raise BadLine(line, f"{name}: {error}") from None
        yield Row(values[-3], values[-2], values[-1])


def _cells(lines: Iterator[str], header: Header, wanted: list[int]) -> Iterator[Cells]:
    """The wanted cells of each row that holds a request."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width, needed, last = len(header.names), max(wanted) + 1, wanted[-1]
    pick, end = itemgetter(*wanted), header.line
    try:
        for row in reader:
            line, end = end + 1, header.line + reader.line_num
            is_plain = len(row) == width and row[last].isdecimal() and not row[0].startswith("#")
            if not is_plain and _holds_no_request(row, header):
                continue
            if not is_plain and (len(row) < needed or any(map(str.strip, row[width:]))):
                raise BadLine(
                    line,
                    f"{len(row)} cells where the header has {width}; mend or remove the row"
                    + (", and quote any number with a comma" if len(row) > width else ""),
                )
            yield line, pick(row)
    except csv.Error as error:
        raise BadLine(end + 1, f"not valid CSV ({error}); look for a stray quote") from None


def _holds_no_request(row: list[str], header: Header) -> bool:
    """A blank row, a comment, a rule, or the header again where files were joined."""
    names = [folded(cell) for cell in row]
    return not any(names) or row[0].startswith("#") or names == header.names


def _find_header(lines: Iterator[str]) -> Header:
    near_miss: BadLine | None = None
    first: tuple[int, str] | None = None
    for number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
        if not line.strip():
            continue
        first = first or (number, line.strip())
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True))
                names = [folded(cell) for cell in cells]
                for format in TABLE_FORMATS:
                    missing = [n for n in (format.input, format.output) if folded(n) not in names]
                    if not missing:
                        return Header(number, delimiter, names, format)
                    if len(missing) == 1:
                        near_miss = near_miss or _near_miss(number, format, missing[0], cells)
    if not first:
        raise BadLine(1, "the file is empty")
    known = "; ".join(f"{f.time}, {f.input}, {f.output} ({f.name})" for f in TABLE_FORMATS)
    raise near_miss or BadLine(
        first[0],
        f"no known header, and the file starts with {shown(first[1])}. A trace is JSON lines "
        f"(Mooncake, Qwen Bailian), or CSV with the columns {known}",
    )


def _near_miss(line: int, format: Format, name: str, cells: list[str]) -> BadLine:
    others = (
        cell for cell in cells if folded(cell) not in map(folded, (format.input, format.output))
    )
    match = closest(name, others)
    fix = f"rename {shown(match)}" if match else "add it"
    return BadLine(line, f"the {format.name} format needs a column {name}; {fix}")
