"""A scenario's workload at any rate, and for as many requests as are wanted."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil
from statistics import fmean

from msgspec.structs import replace

from pdsim.core.problems import BadKey
from pdsim.core.request import Arrival, Workload
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim.workloads import open_workload, workload_notes

MOST_REQUESTS = 50_000  # in one simulation
_MOST_TRACE_ROWS = 100_000
_SAMPLE_REQUESTS = 1000
_MINUTE_NS = 60 * 10**9


@dataclass(frozen=True)
class Sample:
    """The first requests of a workload; of a trace, all that a sweep may replay."""

    arrivals: list[Arrival]
    turns: float  # in a conversation, on average
    input_tokens: float
    output_tokens: float
    notes: list[str]

    @cached_property
    def unshared_tokens(self) -> float:
        """Of a prompt, on average: those that no earlier prompt has."""
        seen: dict[int, int] = {}  # up to where, by stream
        tokens = 0
        for arrival in self.arrivals:
            start = 0
            for stream, end in arrival.request.spans:
                known = max(start, seen.get(stream, 0))
                tokens, seen[stream], start = tokens + max(0, end - known), max(known, end), end
        return tokens / len(self.arrivals)

    def share_of_work(self, percent: float) -> float:
        """Of the prompts' or the answers' tokens, that the shortest so many requests have."""
        requests = [arrival.request for arrival in self.arrivals]
        prompts = sorted(each.input_tokens for each in requests)
        answers = sorted(min(each.output_tokens, each.max_new_tokens) for each in requests)
        count = ceil(len(requests) * percent / 100)
        return min(sum(lengths[:count]) / sum(lengths) for lengths in (prompts, answers))


class Traffic:
    """A trace keeps its bursts: a stretch of it is played faster or slower. `position`, from 0 to
    1, is where in the trace that stretch starts.
    """

    def __init__(self, scenario: Scenario, position: float = 0) -> None:
        self._scenario, self._position = scenario, position
        self._keys = keys = scenario.workload
        if keys.script is not None or keys.max_concurrency:
            name = "max_concurrency" if keys.script is None else "script"
            raise BadKey(("workload", name), "leaves a sweep no arrival rate to set; remove it")
        self.sample = _sample(keys, _version(keys.trace))
        self.is_timed = keys.trace is not None and keys.rate_per_s is None
        self.most_requests = MOST_REQUESTS
        if keys.trace is not None:
            self.most_requests = min(MOST_REQUESTS, len(self.sample.arrivals))

    def at(self, rate_per_s: float, requests: int) -> tuple[Workload, list[str]]:
        """The workload, and the overrides that give it to `pdsim run`."""
        overrides = [f"seed={self._scenario.seed}", f"workload.requests={requests}"]
        if not self.is_timed:
            keys = replace(self._keys, requests=requests, rate_per_s=rate_per_s)
            workload = open_workload(replace(self._scenario, workload=keys))
            return workload, [*overrides, f"workload.rate_per_s={rate_per_s}"]
        arrivals = self.sample.arrivals
        start_ns = arrivals[
            min(int(len(arrivals) * self._position), len(arrivals) - requests)
        ].at_ns
        first = bisect_left(arrivals, start_ns, key=lambda arrival: arrival.at_ns)
        stretch = arrivals[first : first + requests]
        speedup = float(f"{rate_per_s / _rate_of(stretch):.6g}")
        start_s = round(self._keys.start_s + start_ns / 1e9, 9)
        overrides += [f"workload.start_s={start_s}", f"workload.speedup={speedup}"]
        played = [
            Arrival(round((each.at_ns - start_ns) / speedup), each.request) for each in stretch
        ]
        return _Listed(played), overrides

    def own_rates(self) -> tuple[float, float]:
        """A timed trace's mean rate, and that of its busiest minute."""
        arrivals, speedup = self.sample.arrivals, self._keys.speedup
        mean = _rate_of(arrivals) * speedup
        minutes = Counter(int(each.at_ns / speedup) // _MINUTE_NS for each in arrivals)
        return mean, max(mean, max(minutes.values()) / 60)


class _Listed:
    def __init__(self, arrivals: list[Arrival]) -> None:
        self.total = len(arrivals)
        self._arrivals = arrivals

    def arrivals(self) -> Iterator[Arrival]:
        return iter(self._arrivals)

    def follow_ups(self, request_id: int, now_ns: int) -> list[Arrival]:
        return []


def _rate_of(arrivals: list[Arrival]) -> float:
    span_ns = arrivals[-1].at_ns - arrivals[0].at_ns
    if not span_ns:
        raise BadKey(
            ("workload", "trace"),
            f"{len(arrivals)} requests in a row arrive at one instant, so they have no rate; "
            "set workload.rate_per_s to replace the trace's times",
        )
    return (len(arrivals) - 1) / span_ns * 1e9


def _version(path: str | None) -> tuple[int, int] | None:
    """So that an edited trace is read afresh."""
    if path is None or not os.path.isfile(path):
        return None
    return os.stat(path).st_mtime_ns, os.stat(path).st_size


@lru_cache(maxsize=2)
def _sample(keys: WorkloadKeys, version: object) -> Sample:
    def opened(requests: int | None) -> Workload:
        return open_workload(Scenario(workload=replace(keys, requests=requests, speedup=1)))

    most = min(keys.requests or _MOST_TRACE_ROWS, _MOST_TRACE_ROWS)
    workload = opened(_SAMPLE_REQUESTS if keys.trace is None else most)
    if keys.trace is not None and workload.total != most:
        workload = opened(keys.requests)  # so that its notes speak of the user's own count
    arrivals = list(workload.arrivals())
    requests = [arrival.request for arrival in arrivals]
    notes = workload_notes(workload)
    if len(arrivals) == _MOST_TRACE_ROWS:
        notes.append(
            f"only the first {_MOST_TRACE_ROWS:,} requests of the trace were used; "
            "choose others with workload.start_s"
        )
    return Sample(
        arrivals,
        turns=(workload.total or 1) / len(arrivals),
        input_tokens=fmean(each.input_tokens for each in requests),
        output_tokens=fmean(min(each.output_tokens, each.max_new_tokens) for each in requests),
        notes=notes,
    )
