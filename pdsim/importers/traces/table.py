"""The CSV formats: Azure, BurstGPT and Vidur."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from operator import itemgetter

from msgspec import Struct

from pdsim.core.limits import MAX_LINE_CHARACTERS
from pdsim.core.problems import closest, shown
from pdsim.importers.traces.formats import (
    TABLE_FORMATS,
    BadLine,
    Format,
    Reading,
    Row,
    folded,
    row_fix,
)
from pdsim.importers.traces.numbers import Numbers, is_number
from pdsim.importers.traces.times import Times
from pdsim.scenario.workload_schema import WorkloadKeys

_DELIMITERS = ",;\t| "
_MAX_TITLE_LINES = 100
_MAX_HEADER_CHARACTERS = 4096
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


def read_table(lines: Iterator[str], keys: WorkloadKeys) -> Reading:
    header = _find_header(lines)
    format = header.format
    numbers = Numbers(usual_mark="," if header.delimiter == ";" else ".")
    times = Times(format.time_unit_ns, numbers, keys)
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
    times.dates.forget_guesses()
    rows = _rows(chain(sample, cells), parsers)
    return Reading(format, times if format.time in columns else None, rows)


def _rows(cells: Iterator[Cells], parsers: dict[str, Callable[[str], int]]) -> Iterator[Row]:
    columns = list(enumerate(parsers.items()))
    for line, row in cells:
        values = [0]  # the time, if there is no column for it
        for index, (name, parse) in columns:
            try:
                values.append(parse(row[index]))
            except ValueError as error:
                raise BadLine(line, f"{name}: {error}{row_fix(error)}") from None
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
            is_plain = len(row) == width and row[last].isdecimal()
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
    """A blank row, a comment, or the header again where files were joined."""
    if not any(map(str.strip, row)):
        return True
    if row[0].startswith("#"):  # so does a spreadsheet's #DIV/0!, but that row has its numbers
        return row[0].startswith("# ") or not any(map(is_number, row[1:]))
    return len(row) == len(header.names) and [folded(cell) for cell in row] == header.names


def _find_header(lines: Iterator[str]) -> Header:
    near_miss: BadLine | None = None
    titles: list[tuple[int, str]] = []
    for number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
        for delimiter, format in product(_DELIMITERS, TABLE_FORMATS):
            cells = _split(line, delimiter)
            names = [folded(cell) for cell in cells]
            missing = [name for name in (format.input, format.output) if folded(name) not in names]
            if not missing:
                header = Header(number, delimiter, names, format)
                _check_titles(titles, header)
                return header
            if len(missing) == 1:
                near_miss = near_miss or _near_miss(number, format, missing[0], cells)
        if line.strip():
            titles.append((number, line[:_MAX_HEADER_CHARACTERS]))
    if not titles:
        raise BadLine(1, "the file is empty")
    known = "; ".join(f"{f.time}, {f.input}, {f.output} ({f.name})" for f in TABLE_FORMATS)
    raise near_miss or BadLine(
        titles[0][0],
        f"no known header, and the file starts with {shown(titles[0][1].strip())}. "
        "A trace is JSON lines "
        f"(Mooncake, Qwen Bailian), or CSV with the columns {known}",
    )


def _split(line: str, delimiter: str) -> list[str]:
    text = line[:_MAX_HEADER_CHARACTERS]
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))


def _check_titles(titles: list[tuple[int, str]], header: Header) -> None:
    """Sorting a file can move its header below some rows, which must not pass for a title."""
    columns = [header.column(name) or 0 for name in (header.format.input, header.format.output)]
    for number, line in titles:
        cells = _split(line, header.delimiter)
        if len(cells) > max(columns) and all(is_number(cells[index]) for index in columns):
            raise BadLine(number, f"a row stands above the header on line {header.line}; move it")


def _near_miss(line: int, format: Format, name: str, cells: list[str]) -> BadLine:
    others = (
        cell for cell in cells if folded(cell) not in map(folded, (format.input, format.output))
    )
    match = closest(name, others)
    fix = f"rename {shown(match)}" if match else "add it"
    return BadLine(line, f"the {format.name} format needs a column {name}; {fix}")
