"""Counts and latencies, from the requests' records."""

from collections import Counter
from hashlib import blake2b
from itertools import groupby, pairwise
from typing import Any

import msgspec

from pdsim.core.life_cycle import LifeCycle
from pdsim.core.result import RequestRecord, Summary
from pdsim.judge.histogram import Histogram

# A request with several samples counts under the first of these that any sample has.
_OUTCOMES = ("unfinished", "rejected", "failed", "aborted", "completed")


def summarise(
    records: list[RequestRecord], gaps: Histogram, has_tokens: bool, life_cycle: LifeCycle
) -> dict[str, Any]:
    """The measured fields of a `Result`. The records are in order of id and sample."""
    counts: Counter[str] = Counter()
    done: list[RequestRecord] = []
    for _, group in groupby(records, key=lambda record: record.id):
        samples = list(group)
        outcome = min((record.outcome for record in samples), key=_OUTCOMES.index)
        counts[outcome] += 1
        if outcome == "completed":
            done += samples
    first_arrival_ns = min((record.arrived_ns for record in records), default=0)
    duration = (
        max((r.last_token_ns for r in done), default=first_arrival_ns) - first_arrival_ns
    ) / 1e9
    output_tokens = sum(record.output_tokens for record in done)
    fields: dict[str, Any] = {
        **{outcome: counts[outcome] for outcome in _OUTCOMES},
        "submitted": counts.total(),
        "tokens_digest": _tokens_digest(done) if has_tokens else None,
        "total_input_tokens": sum(record.input_tokens for record in done if not record.sample),
        "total_output_tokens": output_tokens,
        "total_cached_tokens": sum(record.cached_tokens for record in done if not record.sample),
        "retractions": sum(record.retractions for record in records),
        "duration": duration,
        "request_throughput": counts["completed"] / duration if duration else 0.0,
        "output_throughput": output_tokens / duration if duration else 0.0,
        "stages": _stages(done, life_cycle),
        "ttft_breakdown_ms": ttft_breakdown(done, life_cycle),
    }
    tpots = [
        (r.last_token_ns - r.first_token_ns) / (r.output_tokens - 1)
        for r in done
        if r.output_tokens > 1
    ]
    mean_gap, median_gap, p99_gap = gaps.mean(), gaps.quantile(0.5), gaps.quantile(0.99)
    for name, summary in {
        "ttft": summary_of([r.first_token_ns - r.arrived_ns for r in done]),
        "tpot": summary_of(tpots),
        "itl": None
        if mean_gap is None or median_gap is None or p99_gap is None
        else Summary(mean_gap / 1e6, median_gap / 1e6, p99_gap / 1e6),
        "e2e_latency": summary_of([r.last_token_ns - r.arrived_ns for r in done]),
    }.items():
        for statistic in ("mean", "median", "p99"):
            fields[f"{statistic}_{name}_ms"] = summary and getattr(summary, f"{statistic}_ms")
    return fields


def summary_of(values_ns: list[float]) -> Summary | None:
    if not values_ns:
        return None
    values_ns = sorted(values_ns)

    def quantile_ms(share: float) -> float:
        index, part = divmod(share * (len(values_ns) - 1), 1)
        low, high = values_ns[int(index)], values_ns[min(int(index) + 1, len(values_ns) - 1)]
        return (low + (high - low) * part) / 1e6

    return Summary(sum(values_ns) / len(values_ns) / 1e6, quantile_ms(0.5), quantile_ms(0.99))


def _stages(done: list[RequestRecord], life_cycle: LifeCycle) -> dict[str, Summary]:
    stages, arrivals = {}, [record.arrived_ns for record in done]
    starts: dict[str, list[int]] = {}
    for index, stage in enumerate(life_cycle.stages):
        ends = [record.stage_ends_ns[index] for record in done]
        spans = zip(starts.get(stage.role, arrivals), ends, strict=True)
        if summary := summary_of([end - start for start, end in spans if 0 <= start <= end]):
            stages[stage.name] = summary
        starts[stage.role] = ends
    return stages


def ttft_breakdown(done: list[RequestRecord], life_cycle: LifeCycle) -> dict[str, float]:
    """The mean milliseconds of each step on the path to the first token."""
    if not done:
        return {}
    marks = [record.arrived_ns for record in done]
    firsts = [record.first_token_ns for record in done]
    totals = [sum(marks)]
    for closing_stage in life_cycle.ttft_path.values():
        ends = firsts
        if closing_stage:
            index = life_cycle.stage_index[closing_stage]
            ends = [record.stage_ends_ns[index] for record in done]
        marks = list(map(min, map(max, marks, ends), firsts))
        totals.append(sum(marks))
    steps = zip(life_cycle.ttft_path, pairwise(totals), strict=True)
    return {name: (end - start) / len(done) / 1e6 for name, (start, end) in steps}


def _tokens_digest(done: list[RequestRecord]) -> str:
    tokens = [(record.id, record.sample, record.tokens) for record in done]
    return blake2b(msgspec.msgpack.encode(tokens), digest_size=16).hexdigest()
