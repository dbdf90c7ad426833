"""A trace's time column: numbers in the format's unit, or dates however they are spelt."""

from math import isnan

from pdsim.core.problems import shown
from pdsim.importers.traces.dates import Dates
from pdsim.importers.traces.numbers import Numbers, is_number
from pdsim.scenario.workload_schema import DateOrder

_MAX_TIME_NS = 10**19  # three centuries, so Unix time in a finer unit than the format's is refused


class Times:
    """The first cell decides between numbers and dates. A failure is a ValueError."""

    def __init__(self, unit_ns: int | None, numbers: Numbers, order: DateOrder | None) -> None:
        self._unit_ns, self._numbers = unit_ns, numbers
        self.dates = Dates(order)
        self._are_numbers: bool | None = None

    def nanoseconds(self, text: str) -> int:
        if self._are_numbers is None and is_number(text):
            self._are_numbers = True
        if self._are_numbers:
            return self.of_number(self._numbers.number(text))
        time_ns = self.dates.nanoseconds(text := text.strip())
        if time_ns is None:
            what = "a number or a date" if self._unit_ns else "a date like 2023-11-16 18:15:46.68"
            raise ValueError(f"{shown(text)} is not {what}" if text else "it is empty")
        self._are_numbers = False
        return time_ns

    def of_number(self, number: float) -> int:
        if isinstance(number, float) and isnan(number):
            raise ValueError("NaN is not a time")
        self._unit_ns = self._unit_ns or _unix_unit_ns(number)
        if not abs(number) * self._unit_ns < _MAX_TIME_NS:
            unit = {10**9: "seconds", 10**6: "milliseconds"}.get(self._unit_ns, "Unix time")
            raise ValueError(f"{shown(number)} is too large a time in {unit}; convert the column")
        whole, fraction = divmod(number, 1)  # a float cannot hold Unix time in nanoseconds
        return int(whole) * self._unit_ns + round(fraction * self._unit_ns)


def _unix_unit_ns(number: float) -> int:
    """Between 2001 and 2286, the size of a Unix time gives its unit away."""
    for unit_ns in (10**9, 10**6, 10**3, 1):
        if 10**18 <= number * unit_ns < 10**19:
            return unit_ns
    raise ValueError(
        f"{shown(number)} is neither a date nor a Unix time, so its unit is unknown; "
        "for seconds, name the columns arrived_at, num_prefill_tokens and num_decode_tokens"
    )
