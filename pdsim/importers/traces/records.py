"""The JSON formats: Mooncake and Qwen Bailian."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import msgspec

from pdsim.core.limits import MAX_LINE_CHARACTERS, MAX_TOKENS
from pdsim.core.problems import closest, shown
from pdsim.importers.traces.formats import (
    BAILIAN,
    MOONCAKE,
    BadLine,
    Format,
    Reading,
    Row,
    folded,
    row_fix,
)
from pdsim.importers.traces.numbers import Numbers
from pdsim.importers.traces.times import Times
from pdsim.scenario.workload_schema import WorkloadKeys

Record = tuple[int, Any]  # the line that it starts on, and the decoded JSON

_KEYS = ("timestamp", "input_length", "output_length", "hash_ids", "chat_id")
_KEYS_BY_FOLDED = {folded(key): key for key in _KEYS}
_USUAL_KEYS = frozenset(_KEYS[:4])
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")
_CHUNK_CHARACTERS = 2**16


def json_lines(lines: Iterator[str]) -> Iterator[Record]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(lines, 1):
        try:
            yield number, decode(line)
        except (msgspec.DecodeError, RecursionError):
            # Joined files leave a byte order mark, or two records, on one line.
            if not line.lstrip("\ufeff \t").startswith(("#", "//")):
                yield from json_values(iter([line]), number)


def json_stream(file: TextIO) -> Iterator[Record]:
    """The same records as one array, or spread over lines, as `jq` leaves them."""
    return json_values(iter(lambda: file.read(_CHUNK_CHARACTERS), ""), 1)


def json_values(chunks: Iterator[str], line: int) -> Iterator[Record]:
    """Objects one after another or in a list. Python's own reader takes `Infinity` too."""
    decode, text, start = json.JSONDecoder().raw_decode, "", 0
    for chunk in chain(chunks, [""]):
        text, start = text[start:] + chunk, 0
        while True:
            gap = _BETWEEN_RECORDS.match(text, start)
            assert gap
            line, start = line + gap[0].count("\n"), gap.end()
            if start == len(text):
                break
            try:
                record, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                if chunk and len(text) - start <= MAX_LINE_CHARACTERS:
                    break  # the rest of it may be in the next chunk
                cause = getattr(error, "msg", "too deep or too long")
                raise BadLine(
                    line, f"not valid JSON ({cause}) in {shown(text[start:][:80].strip())}"
                ) from None
            yield line, record
            line, start = line + text.count("\n", start, end), end


def read_records(records: Iterator[Record], keys: WorkloadKeys) -> Reading:
    first = next(records, None)
    if first is None:
        raise BadLine(1, "the file holds no request")
    names = _respelt(*first)
    format = BAILIAN if "chat_id" in names else MOONCAKE
    numbers = Numbers(usual_mark=".")
    times = Times(format.time_unit_ns, numbers, keys) if "timestamp" in names else None
    return Reading(format, times, _rows(chain([first], records), format, numbers, times))


def _rows(
    records: Iterator[Record], format: Format, numbers: Numbers, times: Times | None
) -> Iterator[Row]:
    for line, record in records:
        if type(record) is not dict or not record.keys() >= _USUAL_KEYS:
            record = _respelt(line, record)
        key = "timestamp"
        try:
            time_ns = 0
            if times:
                time = record[key]
                is_number = type(time) is int or type(time) is float
                time_ns = times.of_number(time) if is_number else times.nanoseconds(_text(time))
            elif key in record:
                raise ValueError("the first record has none; give every record one")
            input_tokens = _tokens(record[key := "input_length"], numbers)
            output_tokens = _tokens(record[key := "output_length"], numbers)
            blocks = _blocks(record.get(key := "hash_ids"))
        except KeyError:
            match = closest(key, (name for name in record if name not in _KEYS))
            fix = f"rename {shown(match)}" if match else "add it or remove the record"
            raise BadLine(line, f"the {format.name} format needs the key {key}; {fix}") from None
        except ValueError as error:
            raise BadLine(line, f"{key}: {error}{row_fix(error)}") from None
        yield Row(time_ns, input_tokens, output_tokens, blocks)


def _respelt(line: int, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise BadLine(line, f"expected a JSON object for each request, not {shown(record)}")
    return {_KEYS_BY_FOLDED.get(folded(key)) or key: value for key, value in record.items()}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a number, not {shown(value)}")
    return value


def _tokens(value: Any, numbers: Numbers) -> int:
    if type(value) is int or type(value) is float:
        if 0 <= value <= MAX_TOKENS and value == int(value):
            return int(value)
        raise ValueError(f"{shown(value)} is not a whole number from 0 to {MAX_TOKENS:,}")
    return numbers.tokens(_text(value))


def _blocks(value: Any) -> list[int | str] | None:
    kinds = set(map(type, value)) if type(value) is list else {type(value)}
    if value is None or (type(value) is list and kinds <= {int}):
        return value
    if type(value) is not list or not kinds <= {int, float, str}:
        raise ValueError("expected a list of whole numbers")
    return [_block(block) for block in value]


def _block(block: int | float | str) -> int | str:
    """7, 7.0 and "7" are one id."""
    if isinstance(block, str):
        return int(block) if block.isdecimal() and len(block) < 40 else block
    if isinstance(block, float) and not (block.is_integer() and abs(block) <= 2**53):
        raise ValueError(f"{shown(block)} is not an exact whole number")
    return int(block)
