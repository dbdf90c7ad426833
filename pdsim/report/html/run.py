"""What a run's report shows."""

from collections import Counter, defaultdict
from collections.abc import Callable
from heapq import nlargest
from itertools import cycle, zip_longest
from operator import attrgetter
from statistics import median
from typing import Any

from pdsim.core.findings import Finding
from pdsim.core.keys import ROLES, Role
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.result import RequestRecord, Run
from pdsim.judge.summary import ttft_breakdown
from pdsim.report.html.charts import Chart, Marks, Series, histogram, over_time, stacked_bar
from pdsim.report.html.recorder import Recorder
from pdsim.report.html.svg import COLOURS
from pdsim.report.terminal import feature_rows

_SLOWEST = 10
_MAX_ROWS = 64
_TIME_BINS = 100
_LEAST_HANG_SHOWN = 0.25  # as a share of the time before it
_STEP_COLOURS = (6, 4, 5, 1, 0, 2, 3)  # along the path to the first token
_DECODING_COLOUR = 7
# From the bottom of the stack: work, then what waits for it.
_QUEUE_COLOURS = {
    "forward": 0,
    "running": 0,
    "finishing": 7,
    "inflight": 2,
    "transfer": 2,
    "waiting": 1,
    "bootstrap": 5,
    "prealloc": 4,
    "retracted": 3,
    "quarantine": 6,
}
_POOLS = {"pages": ("held by requests", 0), "cache": ("prefix cache", 7)}


def run_sections(run: Run, recorder: Recorder) -> dict[str, Any]:
    done = [record for record in run.requests if record.outcome == "completed"]
    breakdown = run.result.ttft_breakdown_ms
    steps = _coloured(breakdown)
    ends = Counter((r.outcome, r.reason) for r in run.requests if r.outcome != "completed")
    return {
        "distributions": _distributions(run, done),
        "steps": steps,
        "steps_bar": stacked_bar(steps, sum(breakdown.values()), 1040),
        "step_legend": [*(step[:2] for step in steps), ("decoding", _DECODING_COLOUR)],
        "timelines": _timelines(recorder, done, run.result.finding) if run.requests else [],
        "has_marks": bool(recorder.faults or run.result.finding),
        "slowest": {
            "to the first token": _slowest(done, attrgetter("ttft_ms"), run.life_cycle, False),
            "from end to end": _slowest(done, attrgetter("e2e_latency_ms"), run.life_cycle, True),
        },
        "replicas": _replicas(done),
        "features": feature_rows(run.result),
        "other_ends": ends.most_common(_MAX_ROWS),
    }


def _ttfts_ms(records: list[RequestRecord]) -> list[float]:
    return [record.ttft_ms for record in records]


def _tpots_ms(records: list[RequestRecord]) -> list[float]:
    return [record.tpot_ms for record in records if record.output_tokens > 1]


def _distributions(run: Run, done: list[RequestRecord]) -> list[Chart]:
    charts = []
    for key, title, values in (
        ("ttft", "Time to first token", _ttfts_ms(done)),
        ("tpot", "Time per output token", _tpots_ms(done)),
        ("e2e_latency", "End to end", [record.e2e_latency_ms for record in done]),
    ):
        marks = {name: getattr(run.result, f"{name}_{key}_ms") for name in ("median", "p99")}
        charts += [histogram(title, values, marks)] if values else []
    return charts


def _marks(recorder: Recorder, finding: Finding | None) -> Marks:
    """A hang is a time without events, so the recorder is first carried on through it."""
    faults = recorder.deployment.scenario.faults
    moments = [
        (at_ns / 1e9, f"fault {index}: {faults[index].__struct_config__.tag}")
        for index, at_ns in recorder.faults.items()
    ]
    if finding is None:
        return Marks(moments)
    recorder.extend(recorder.last_event_ns)
    if finding.verdict in ("deadlock", "livelock"):  # these last, however soon they were seen
        recorder.extend(round(recorder.changed_ns * (1 + _LEAST_HANG_SHOWN)))
    if finding.timeline and (at_ms := finding.timeline[-1].at_ms) is not None:
        recorder.extend(round(at_ms * 1e6))
        moments.append((at_ms / 1e3, f"{finding.verdict}: {finding.timeline[-1].what}"))
    is_hang = finding.verdict in ("deadlock", "livelock", "stall")
    is_still = is_hang and recorder.end_ns > 1.01 * recorder.changed_ns
    return Marks(moments, recorder.changed_ns / 1e9 if is_still else None)


def _timelines(
    recorder: Recorder, done: list[RequestRecord], finding: Finding | None
) -> list[Chart]:
    marks = _marks(recorder, finding)
    deployment, means = recorder.deployment, recorder.means()
    edges_s = [edge / 1e9 for edge in recorder.edges_ns()]
    charts = [
        over_time(f"Requests in {role}'s queues", edges_s, _queues(means, role), marks)
        for role in ROLES
    ]
    for role in ROLES:
        layout = deployment.layouts[role]
        pages = deployment.capacities[role].pages * layout.replicas * layout.dp_size
        used = {kind: means.get(f"{role}.{kind}", []) for kind in _POOLS}
        # Pages taken ahead of need may overdraw the pool.
        beside = zip_longest(used["pages"], used["cache"], fillvalue=0)
        used["pages"] = [min(held, pages - cached) for held, cached in beside]
        series = [
            Series(name, colour, [100 * mean / pages for mean in used[kind]])
            for kind, (name, colour) in _POOLS.items()
        ]
        title = f"KV use on {role}, % of {pages * deployment.scenario.page_size:,} tokens"
        charts.append(over_time(title, edges_s, series, marks))
    return charts + _by_arrival(done, edges_s[-1], marks) if done else charts


def _queues(means: dict[str, list[float]], role: Role) -> list[Series]:
    own = [name.removeprefix(f"{role}.") for name in means if name.startswith(f"{role}.")]
    return [
        Series(name, _QUEUE_COLOURS.get(name, index % COLOURS), means[f"{role}.{name}"])
        for index, name in enumerate(dict.fromkeys([*_QUEUE_COLOURS, *own]))
        if name in own and name not in _POOLS
    ]


def _by_arrival(done: list[RequestRecord], end_s: float, marks: Marks) -> list[Chart]:
    bins: list[list[RequestRecord]] = [[] for _ in range(_TIME_BINS)]
    for record in done:
        bins[min(_TIME_BINS - 1, int(record.arrived_ns / 1e9 / end_s * _TIME_BINS))].append(record)
    edges_s = [end_s * index / _TIME_BINS for index in range(_TIME_BINS + 1)]
    charts = []
    for title, values in (
        ("Time to first token by arrival, ms", list(map(_ttfts_ms, bins))),
        ("Time per output token by arrival, ms", list(map(_tpots_ms, bins))),
    ):
        series = [
            Series("slowest", 1, [max(each, default=None) for each in values], is_line=True),
            Series("median", 0, [median(each) if each else None for each in values], is_line=True),
        ]
        charts.append(over_time(title, edges_s, series, marks))
    return charts


def _coloured(breakdown_ms: dict[str, float]) -> list[tuple[str, int, float]]:
    return list(zip(breakdown_ms, cycle(_STEP_COLOURS), breakdown_ms.values(), strict=False))


def _slowest(
    done: list[RequestRecord],
    measure: Callable[[RequestRecord], float],
    life_cycle: LifeCycle,
    with_decoding: bool,
) -> list[dict[str, Any]]:
    records = nlargest(_SLOWEST, done, key=measure)
    rows = []
    for record in records:
        pieces = _coloured(ttft_breakdown([record], life_cycle))
        if with_decoding:
            pieces.append(("decoding", _DECODING_COLOUR, record.e2e_latency_ms - record.ttft_ms))
        bar = stacked_bar(pieces, measure(records[0]), 340)
        rows.append({"record": record, "ms": measure(record), "bar": bar})
    return rows


def _replicas(done: list[RequestRecord]) -> list[tuple[str, int, int, int, float, float | None]]:
    """Empty with one on each side."""
    served: defaultdict[tuple[int, int], list[RequestRecord]] = defaultdict(list)
    for record in done:
        served[0, record.prefill_replica].append(record)
        served[1, record.decode_replica].append(record)
    if len(served) <= len(ROLES):
        return []
    return [
        (
            f"{ROLES[side]}{replica}",
            len(records),
            sum(record.input_tokens for record in records),
            sum(record.cached_tokens for record in records),
            median(_ttfts_ms(records)),
            median(tpots) if (tpots := _tpots_ms(records)) else None,
        )
        for (side, replica), records in sorted(served.items())
        if 0 <= replica < _MAX_ROWS
    ]
