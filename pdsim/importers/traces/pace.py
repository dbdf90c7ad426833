"""Notices arrivals so sparse or so dense that the trace's times may be in another unit."""

from pdsim.importers.traces.times import UNIT_NAMES

_LONG_GAP_NS = 7 * 86_400 * 10**9
_SPARSE_NS = 300 * 10**9
_DENSE_NS = 10**6
_DENSE_IF_FRACTIONAL_NS = 50 * 10**6  # a log in milliseconds seldom has fractions of one
_ENOUGH_GAPS = 10


class Pace:
    def __init__(self) -> None:
        self._last_ns: int | None = None
        self._gaps = self._span_ns = self._longest_ns = self._sparse_gaps = 0
        self._has_fraction_of_ms = False

    def add(self, time_ns: int) -> None:
        if self._last_ns is not None and (gap_ns := time_ns - self._last_ns):
            self._gaps += 1
            self._span_ns += gap_ns
            if gap_ns >= _SPARSE_NS:
                self._sparse_gaps += 1
                self._longest_ns = max(self._longest_ns, gap_ns)
            elif gap_ns % 10**6:
                self._has_fraction_of_ms = True
        self._last_ns = time_ns

    def note(self, assumed_unit_ns: int | None) -> str | None:
        """The unit is given only where nothing but the format's custom chose it."""
        if not self._gaps:
            return None
        mean_ns = self._span_ns / self._gaps
        is_sparse = self._sparse_gaps == self._gaps or (
            self._gaps >= _ENOUGH_GAPS and 2 * self._sparse_gaps > self._gaps
        )
        dense_ns = _DENSE_IF_FRACTIONAL_NS if self._has_fraction_of_ms else _DENSE_NS
        if self._longest_ns > _LONG_GAP_NS:
            seen = f"the trace has a gap of {self._longest_ns / 86_400e9:,.0f} days with no request"
        elif assumed_unit_ns and is_sparse:
            seen = f"the trace's requests are {mean_ns / 1e9:,.0f} s apart on average"
        elif assumed_unit_ns == 10**6 and mean_ns <= dense_ns:
            seen = f"the trace's times are only {mean_ns / 1e6:.2g} ms apart on average"
        else:
            return None
        if not assumed_unit_ns:
            return seen
        return f"{seen}; if they are not in {UNIT_NAMES[assumed_unit_ns]}, set workload.time_unit"
