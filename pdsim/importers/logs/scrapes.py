"""Prometheus scrapes of either engine, and SGLang's answer to /v1/loads."""

import json
import re
from collections import defaultdict, deque
from pathlib import PurePath
from typing import Any, NamedTuple

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import (
    MAX_SERIES,
    Line,
    Load,
    Series,
    Stream,
    role_named,
)

# Each metric that is read, and the field of a load that it adds to.
_METRICS = {
    "num_running_reqs": "running",
    "num_requests_running": "running",
    "num_queue_reqs": "queued",
    "num_waiting_reqs": "queued",
    "num_requests_waiting": "queued",
    "num_requests_kv_fetch_by_stage": "fetching",
    "num_decode_prealloc_queue_reqs": "prealloc",
    "num_decode_transfer_queue_reqs": "transfer",
    "num_decode_retracted_queue_reqs": "retracted",
    "num_prefill_prealloc_queue_reqs": "bootstrap",
    "num_prefill_bootstrap_queue_reqs": "bootstrap",
    "num_prefill_inflight_queue_reqs": "inflight",
    "token_usage": "usage",
    "kv_cache_usage_perc": "usage",
    "gpu_cache_usage_perc": "usage",
    "generation_tokens_total": "tokens",
    "prompt_tokens_total": "tokens",
    "realtime_tokens_total": "tokens",
    "total_prefill_uncached_tokens": "tokens",
    "decode_steps": "tokens",  # from /v1/loads
    "num_preemptions_total": "preemptions",
}
_COUNTS = ("running", "queued", "prealloc", "transfer", "retracted", "bootstrap", "inflight")
_SAMPLE = re.compile(
    r"(sglang|vllm)[:_](\w+)(?:\{(.*)\})?[ \t]+(\d{1,18}(?:\.\d+)?(?:[eE][+-]?\d{1,2})?)(?:\s|$)"
)
_LABEL = re.compile(r'\b(\w{1,64})="((?:[^"\\]|\\.){0,400})"')
_REPLICA = re.compile(r"(?i)(?:prefill|decode)[-_]?(\d+)(?=[-_.].*[\da-z])")
_MOST_SAMPLES = 20_000  # of one scrape
_SCRAPES_KEPT = 32  # of one stream


class _Sample(NamedTuple):
    field: str
    labels: dict[str, str]
    value: float
    line: Line


class _Reading(NamedTuple):
    stream: Stream
    load: Load


class _Source(NamedTuple):
    role: Role | None
    server: str
    rank: str
    form: str  # metrics or loads


class Scrapes:
    def __init__(self) -> None:
        self._open: dict[Stream, dict[tuple[str, str], _Sample]] = {}
        self._readings: dict[_Source, deque[_Reading]] = {}

    def add_line(self, stream: Stream, number: int, text: str) -> bool:
        """Says whether the line was a sample."""
        if not (match := _SAMPLE.match(text)):
            return False
        stream.engine = "sglang" if match[1] == "sglang" else "vllm"
        if field := _METRICS.get(match[2]):
            key = (match[2], match[3] or "")
            if key in self._open.get(stream, ()):
                self._close(stream)
            samples = self._open.setdefault(stream, {})
            if len(samples) < _MOST_SAMPLES:
                line = Line(stream.file, number, None, text[:300])
                samples[key] = _Sample(field, dict(_LABEL.findall(key[1])), float(match[4]), line)
        return True

    def add_snapshots(self, stream: Stream, text: str) -> bool:
        """Says whether the text was one or more answers of /v1/loads."""
        end, snapshots = 0, []
        try:
            while start := re.compile(r"\S").search(text, end):
                answer, end = json.JSONDecoder().raw_decode(text, start.start())
                line = Line(stream.file, text.count("\n", 0, start.start()) + 1, None, "")
                snapshots.append([_snapshot(load, line) for load in answer["loads"]])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            return False
        stream.engine = "sglang"
        for ranks in snapshots:
            self._keep(stream, [sample for samples in ranks for sample in samples], "loads")
        return True

    def series(self) -> list[Series]:
        self.end_file()
        found = []
        for source, readings in self._readings.items():
            # SGLang's gauges go stale in a stall, so its snapshots take their place if they can.
            fresh = self._readings.get(source._replace(form="loads"), ())
            if fresh is not readings and sum(r.load.tokens is not None for r in fresh) > 1:
                continue
            ordered = sorted(readings, key=_order)
            loads, stream = [reading.load for reading in ordered], ordered[-1].stream
            found.append(Series(stream, source.rank, source.role, loads, is_scraped=True))
        return found

    def end_file(self) -> None:
        for stream in list(self._open):
            self._close(stream)

    def _close(self, stream: Stream) -> None:
        self._keep(stream, list(self._open.pop(stream).values()), "metrics")

    def _keep(self, stream: Stream, samples: list[_Sample], form: str) -> None:
        by_rank: dict[str, list[_Sample]] = defaultdict(list)
        for sample in samples:
            by_rank[sample.labels.get("dp_rank") or sample.labels.get("engine", "")].append(sample)
        # The HTTP server's counters have no rank, and count for all.
        shared = by_rank.pop("", []) if len(by_rank) > 1 else []
        role = _role(samples) or stream.role
        replica = _REPLICA.search(PurePath(stream.file).stem)
        server = f"{stream.engine} {stream.source} {replica[1] if replica else ''}"
        for index, own in by_rank.items():
            is_one_of_many = index.isdecimal() and (len(by_rank) > 1 or index != "0")
            key = _Source(role, server, f"DP{index}" if is_one_of_many else "", form)
            if key in self._readings or len(self._readings) < MAX_SERIES:
                readings = self._readings.setdefault(key, deque(maxlen=_SCRAPES_KEPT))
                readings.append(_Reading(stream, _load(own + shared)))


def _snapshot(load: dict[str, Any], line: Line) -> list[_Sample]:
    sides = load.get("disaggregation") or {}
    labels = {"dp_rank": str(load.get("dp_rank", 0)), "engine_type": str(sides.get("mode", ""))}
    values = {name: float(value) for name, value in load.items() if name in _METRICS}
    queues = {f"num_{name}": float(sides[name]) for name in sides if f"num_{name}" in _METRICS}
    if "num_waiting_reqs" in values:  # it counts the queues before the waiting queue too
        early = sum(n for name, n in queues.items() if "inflight" not in name)
        values["num_waiting_reqs"] = max(0, values["num_waiting_reqs"] - early)
    if sides.get("mode") == "decode":
        values.pop("total_prefill_uncached_tokens", None)
    if "decode_moments" in load:
        values["decode_steps"] = float((load["decode_moments"] or [0])[0])
    values = {name: value for name, value in (values | queues).items() if 0 <= value < 1e18}
    line = line._replace(text=", ".join(f"{name}: {value:g}" for name, value in values.items()))
    return [_Sample(_METRICS[name], labels, value, line) for name, value in values.items()]


def _role(samples: list[_Sample]) -> Role | None:
    for sample in samples:
        if role := role_named(sample.labels.get("engine_type", "")):
            return role
    busy = {sample.field for sample in samples if sample.value}
    if busy & {"prealloc", "transfer"}:
        return "decode"
    return "prefill" if busy & {"bootstrap", "inflight"} else None


def _load(samples: list[_Sample]) -> Load:
    sums: dict[str, float] = defaultdict(float)
    for field, labels, value, _ in samples:
        if field == "fetching":
            sums[field] += 0 if "completed" in labels.get("stage", "") else value
        elif field in ("tokens", "preemptions"):
            sums[field] += value
        else:  # TP ranks and PP stages each report the same requests
            sums[field] = max(sums[field], value)
    fetching = min(sums["fetching"], sums["queued"])
    sums["queued"] -= fetching
    sums["transfer"] += fetching
    counts: dict[str, Any] = {name: int(sums[name]) for name in _COUNTS}
    queues = [sample for sample in samples if sample.field in _COUNTS] or samples
    return Load(
        max(queues, key=lambda sample: sample.value).line,
        usage=sums.get("usage"),
        tokens=sums.get("tokens"),
        preemptions=sums["preemptions"],
        **counts,
    )


def _order(reading: _Reading) -> tuple[object, ...]:
    """A scrape has no time. Counters only rise, and failing that the files' names tell."""
    line = reading.load.line
    name = re.sub(r"(?i)before|first|start", "0", line.file)
    natural = re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
    return (reading.load.tokens or 0, natural, line.number)
