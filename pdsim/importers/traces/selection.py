"""The requests of a trace that a scenario asks for, in order of time.

A first pass checks and counts them, so that a bad row stops the run before it starts. A second
streams them. Only a trace that is out of order is held in memory.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.core.keys import ns_from_s
from pdsim.core.limits import (
    LOOK_AHEAD_ROWS,
    MAX_REQUESTS,
    MAX_UNSORTED_ROWS,
)
from pdsim.core.text import open_text
from pdsim.importers.traces.blocks import SAMPLE_ROWS, block_size_of, fits
from pdsim.importers.traces.detect import open_reading
from pdsim.importers.traces.formats import Row
from pdsim.importers.traces.pace import Pace
from pdsim.scenario.workload_schema import WorkloadKeys

_CUT_IT = "cut it with workload.requests or workload.end_s"


class Selection:
    def __init__(self, path: Path, keys: WorkloadKeys) -> None:
        self._path, self._keys = path, keys
        self._start_ns = ns_from_s(keys.start_s)
        self._end_ns = float("inf") if keys.end_s is None else ns_from_s(keys.end_s)
        self._sorted_rows: list[Row] | None = None
        self._origin_ns = self._last_ns = self._empty_rows = self._misfit_rows = 0
        self.total = 0
        self.notes: list[str] = []

        with open_reading(path, keys) as reading:
            self.format, self._times = reading.format, reading.times
            self.has_times = reading.times is not None
            lines = _count_lines(path) if keys.requests is None and keys.end_s is None else 0
            if lines > MAX_REQUESTS + 1:
                raise self._too_many()
            sample = list(islice(reading.rows, SAMPLE_ROWS))
            self.block_size = keys.block_size or block_size_of(sample, self.format.block_size)
            is_sorted = self._survey(chain(sample, reading.rows))
        if not is_sorted:
            if lines > MAX_UNSORTED_ROWS + 1 and not keys.start_s:
                raise self._too_many_to_sort()
            self._sort()
        self._conclude()

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        """Each row, after its time from the start of the window."""
        rows = self._inside(self._read() if self._sorted_rows is None else self._sorted_rows)
        left = self.total
        for row in islice(filter(_is_request, rows), self.total):
            yield row.time_ns - self._origin_ns - self._start_ns, row
            left -= 1
        if left:
            raise InputError(f"{self._path}: the file changed during the run")

    def _read(self) -> Iterator[Row]:
        with open_reading(self._path, self._keys) as reading:
            yield from reading.rows

    def _inside(self, rows: Iterable[Row]) -> Iterator[Row]:
        start_ns, end_ns = self._origin_ns + self._start_ns, self._origin_ns + self._end_ns
        return (row for row in rows if start_ns <= row.time_ns < end_ns)

    def _survey(self, rows: Iterable[Row]) -> bool:
        """Counts the selection, unless the rows turn out not to be in order."""
        self.total = self._empty_rows = self._misfit_rows = past_the_cut = 0
        self._pace = Pace()
        for index, row in enumerate(rows):
            if self._sorted_rows is None:
                if index == 0:
                    self._origin_ns = row.time_ns
                elif row.time_ns < self._last_ns:
                    return False
                self._last_ns = row.time_ns
            offset_ns = row.time_ns - self._origin_ns
            if offset_ns >= self._end_ns or self.total == self._keys.requests:
                past_the_cut += 1
                if past_the_cut > LOOK_AHEAD_ROWS:
                    self.notes.append(
                        f"the first {index:,} rows of the trace are in order of time; "
                        "the rest were taken to be later, and not read"
                    )
                    break
            elif offset_ns >= self._start_ns:
                self._count(row)
        return True

    def _count(self, row: Row) -> None:
        if not _is_request(row):
            self._empty_rows += 1
            return
        self.total += 1
        if self.total > MAX_REQUESTS:
            raise self._too_many()
        self._pace.add(row.time_ns)
        self._misfit_rows += not fits(row, self.block_size)

    def _sort(self) -> None:
        self._origin_ns = self._last_ns
        for row in self._read():
            self._origin_ns = min(self._origin_ns, row.time_ns)
            self._last_ns = max(self._last_ns, row.time_ns)
        by_time, count = attrgetter("time_ns"), self._keys.requests
        rows = self._inside(self._read())
        if count and count <= MAX_UNSORTED_ROWS:
            earliest = heapq.nsmallest(count, filter(_is_request, rows), key=by_time)
            last_ns = earliest[-1].time_ns if len(earliest) == count else self._last_ns
            rows = (row for row in self._inside(self._read()) if row.time_ns <= last_ns)
        kept = list(islice(rows, MAX_UNSORTED_ROWS + 1))
        if len(kept) > MAX_UNSORTED_ROWS:
            raise self._too_many_to_sort()
        self._sorted_rows = sorted(kept, key=by_time)
        self._survey(self._sorted_rows)

    def _conclude(self) -> None:
        keys = self._keys
        if not self.total:
            if keys.start_s or keys.end_s:
                span_s = (self._last_ns - self._origin_ns) / 1e9
                raise InputError(
                    f"{self._path}: no request lies between workload.start_s and workload.end_s; "
                    f"they count from the first row, and the last one read is at {span_s:,.1f} s"
                )
            raise InputError(f"{self._path}: no row has both input and output tokens")
        if self._empty_rows:
            self.notes.append(
                f"trace rows left out for having no input or no output tokens: {self._empty_rows:,}"
            )
        if self._times and not keys.rate_per_s:
            pace = self._pace.note(self._times.assumed_unit_ns)
            self.notes += self._times.notes + ([pace] if pace else [])
        if not keys.block_size and self.block_size != self.format.block_size:
            self.notes.append(
                f"a hash id was taken for {self.block_size} tokens, by the prompts' lengths, and "
                f"not the {self.format.name} format's {self.format.block_size}; "
                "set workload.block_size if that is wrong"
            )
        if self._misfit_rows:
            self.notes.append(
                f"trace rows whose hash_ids are not one for each {self.block_size} tokens, "
                f"which workload.block_size sets: {self._misfit_rows:,}"
            )
        if keys.requests and self.total < keys.requests:
            self.notes.append(
                f"the trace has only {self.total:,} of the {keys.requests:,} requests"
            )

    def _too_many_to_sort(self) -> InputError:
        return InputError(
            f"{self._path}: its times are out of order, and at most {MAX_UNSORTED_ROWS:,} "
            f"rows are sorted in memory; sort the file, or {_CUT_IT}"
        )

    def _too_many(self) -> InputError:
        return InputError(f"{self._path}: past the limit of {MAX_REQUESTS:,} rows; {_CUT_IT}")


def _is_request(row: Row) -> bool:
    """BurstGPT marks a failed request with no output."""
    return row.input_tokens > 0 and row.output_tokens > 0


def _count_lines(path: Path) -> int:
    """Up to the limit. It takes seconds where parsing them would take minutes."""
    lines = 0
    with open_text(path) as file:
        while lines <= MAX_REQUESTS + 1 and (chunk := file.read(2**20)):
            lines += chunk.count("\n")
            if "\n" not in chunk:
                break  # the parser decides whether a line this long is too long
    return lines
