"""Reads timings: SGLang's bench_one_batch results, a CSV, or those of an earlier calibration."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import Count, Positive, Role, Size
from pdsim.core.problems import BadKey, shown
from pdsim.core.text import read_text
from pdsim.core.timings import BatchTiming, Timings
from pdsim.importers.benchmarks.records import json_records
from pdsim.importers.traces.formats import folded
from pdsim.importers.traces.numbers import Numbers
from pdsim.scenario.convert import convert

_BatchSize = Annotated[int, Meta(ge=1, le=65536)]
_COLUMNS = ("kind", "batch_size", "new_tokens", "cached_tokens", "time_ms")


class _OneBatch(Struct):
    """Latencies are in seconds."""

    batch_size: _BatchSize
    input_len: Size
    output_len: Size
    prefill_latency: Positive
    median_decode_latency: Positive | None = None  # absent with one output token


class _Row(Struct):
    kind: Role
    batch_size: _BatchSize
    new_tokens: Size
    cached_tokens: Count
    time_ms: Positive


def read_timings(path: Path) -> Timings:
    text = read_text(path)
    if not text.lstrip().startswith(("{", "[")):
        return Timings(source=f"the timings in {path.name}", batches=list(_csv(path, text)))
    batches: list[BatchTiming] = []
    for line, record in json_records(path, text):
        try:
            if "batches" in record:
                return convert(record, Timings)
            batches += _one_batch(convert(record, _OneBatch))
        except BadKey as error:
            raise InputError(
                f"{path}:{line}: {error}. Give the --result-filename of sglang.bench_one_batch, "
                "or the timings.json of a calibration"
            ) from None
    return Timings(source=f"SGLang's bench_one_batch ({path.name})", batches=batches)


def _one_batch(run: _OneBatch) -> Iterator[BatchTiming]:
    yield BatchTiming("prefill", run.batch_size, run.input_len, 0, run.prefill_latency * 1e3)
    if run.median_decode_latency:
        cached = run.input_len + max(0, run.output_len - 2) // 2  # at the middle step
        yield BatchTiming("decode", run.batch_size, 1, cached, run.median_decode_latency * 1e3)


def _csv(path: Path, text: str) -> Iterator[BatchTiming]:
    lines = text.split("\n")
    header_line, delimiter, columns = _find_header(path, lines)
    numbers = Numbers(usual_mark="," if delimiter == ";" else ".")
    parsers: list[Callable[[str], object]] = [folded, *[numbers.tokens] * 3, numbers.number]
    width = len(_cells(lines[header_line - 1], delimiter))
    for line, content in enumerate(lines[header_line:], header_line + 1):
        cells = _cells(content, delimiter)
        if not any(map(str.strip, cells)) or content.startswith("# "):
            continue
        try:
            if len(cells) <= max(columns) or any(map(str.strip, cells[width:])):
                raise BadKey((), f"{len(cells)} cells where the header has {width}; mend the row")
            values = {}
            for name, parse, column in zip(_COLUMNS, parsers, columns, strict=True):
                try:
                    values[name] = parse(cells[column].strip())
                except ValueError as error:
                    raise BadKey((name,), str(error)) from None
            row = convert(values, _Row)
            if row.kind == "decode" and row.new_tokens != 1:
                raise BadKey(("new_tokens",), "a decode step has 1; its context is cached_tokens")
        except BadKey as error:
            raise InputError(f"{path}:{line}: {error}") from None
        yield BatchTiming(row.kind, row.batch_size, row.new_tokens, row.cached_tokens, row.time_ms)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    wanted = [folded(name) for name in _COLUMNS]
    for line, content in enumerate(lines[:100], 1):
        for delimiter in ",;\t":
            names = [folded(cell) for cell in _cells(content, delimiter)]
            if all(name in names for name in wanted):
                return line, delimiter, [names.index(name) for name in wanted]
    raise InputError(
        f"{path}:1: it starts with {shown(lines[0])}. Timings are a CSV with the columns "
        f"{', '.join(_COLUMNS)}, or the --result-filename of sglang.bench_one_batch"
    )


def _cells(content: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [content]
