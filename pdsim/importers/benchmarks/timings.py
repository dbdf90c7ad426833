"""Reads timings: SGLang's one-batch results, a CSV, or those of an earlier calibration."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import Count, NonNegative, Positive, Role, Size
from pdsim.core.problems import BadKey, shown
from pdsim.core.text import read_text
from pdsim.core.timings import BatchTiming, Timings
from pdsim.importers.benchmarks.records import json_records
from pdsim.importers.benchmarks.served_table import HEADING
from pdsim.importers.traces.formats import folded
from pdsim.importers.traces.numbers import Numbers
from pdsim.scenario.convert import convert

_BatchSize = Annotated[int, Meta(ge=1, le=65536)]
_COLUMNS = ("kind", "batch_size", "new_tokens", "cached_tokens", "time_ms")
_JSON_FILES = (
    "the --result-filename of sglang.benchmark.model_batch or .server_batch (formerly "
    "bench_one_batch and bench_one_batch_server), a served benchmark's result, or an earlier "
    "timings.json"
)


class _OneBatch(Struct):
    """Latencies are in seconds."""

    batch_size: _BatchSize
    input_len: Size
    output_len: Size
    prefill_latency: Positive
    median_decode_latency: Positive | None = None  # absent with one output token


class _ServerBatch(Struct):
    batch_size: _BatchSize
    input_len: Size
    output_len: Size
    latency: Positive
    last_ttft: NonNegative | None = None
    ttft: NonNegative | None = None
    output_throughput: NonNegative | None = None
    acc_length: float | None = None
    cache_hit_rate: Annotated[float, Meta(ge=0, le=1)] | None = None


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
    tools: dict[str, None] = {}
    for line, record in json_records(path, text):
        try:
            if "batches" in record:
                return convert(record, Timings)
            if "latency" in record and "prefill_latency" not in record:
                tools["bench_one_batch_server"] = None
                batches += _server_batch(convert(record, _ServerBatch))
            else:
                tools["bench_one_batch"] = None
                batches += _one_batch(convert(record, _OneBatch))
        except BadKey as error:
            raise InputError(f"{path}:{line}: {error}. Give {_JSON_FILES}") from None
    if not batches:
        raise InputError(f"{path} holds no timings. Give {_JSON_FILES}")
    return Timings(source=f"SGLang's {' and '.join(tools)} ({path.name})", batches=batches)


def is_served(path: Path) -> bool:
    """Whether it holds the results of a client that sent a stream of requests."""
    text = read_text(path)
    return '"completed"' in text or bool(HEADING.search(text))


def _one_batch(run: _OneBatch) -> Iterator[BatchTiming]:
    size, tokens = run.batch_size, run.input_len
    yield BatchTiming("prefill", size, tokens, 0, run.prefill_latency * 1e3, clock="step")
    if run.median_decode_latency:
        cached = tokens + max(0, run.output_len - 2) // 2  # at the middle step
        yield BatchTiming("decode", size, 1, cached, run.median_decode_latency * 1e3, clock="step")


def _server_batch(run: _ServerBatch) -> Iterator[BatchTiming]:
    size, tokens = run.batch_size, run.input_len
    if (run.acc_length or 0) > 1:
        raise BadKey(("acc_length",), "this run was speculative, so its steps cannot be timed")
    ttft_s = run.last_ttft or run.ttft
    if not ttft_s:  # older releases leave it out, but their throughput is of the time after it
        if not run.output_throughput:
            raise BadKey((), "bench_one_batch_server gave neither last_ttft nor output_throughput")
        ttft_s = run.latency - size * run.output_len / run.output_throughput
    if not 0 < ttft_s <= run.latency:
        raise BadKey(("latency",), "the first token does not fall within it")
    cached = min(tokens - 1, round(tokens * (run.cache_hit_rate or 0)))
    yield BatchTiming("prefill", size, tokens - cached, cached, ttft_s * 1e3, clock="client")
    if run.output_len > 1 and run.latency > ttft_s:
        step_ms = (run.latency - ttft_s) / (run.output_len - 1) * 1e3
        yield BatchTiming("decode", size, 1, tokens + run.output_len // 2, step_ms, clock="client")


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
        f"{', '.join(_COLUMNS)}, or {_JSON_FILES}"
    )


def _cells(content: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [content]
