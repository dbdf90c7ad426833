"""A trace's time column: numbers in any unit from seconds to nanoseconds, or dates."""

from math import isnan

from pdsim.core.problems import shown
from pdsim.importers.traces.dates import Dates
from pdsim.importers.traces.numbers import Numbers, is_number
from pdsim.scenario.workload_schema import WorkloadKeys

UNIT_NAMES = {10**9: "seconds", 10**6: "milliseconds", 10**3: "microseconds", 1: "nanoseconds"}
_UNITS_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MAX_TIME_NS = 10**19  # three centuries
_UNIX_NS = range(10**18, _MAX_TIME_NS)  # from 2001, the size of a Unix time gives its unit away
# From 2014 to 2039. Narrower, since it overrules the unit of the format.
_RECENT_UNIX_NS = range(14 * 10**17, 22 * 10**17)
_MAX_UPTIME_NS = 10**17  # three years
_SAY_WHICH = "set workload.time_unit to s, ms, us or ns"


class Times:
    """The first cell settles the kind and the unit. A failure is a ValueError."""

    def __init__(self, usual_unit_ns: int | None, numbers: Numbers, keys: WorkloadKeys) -> None:
        self._usual_unit_ns, self._numbers = usual_unit_ns, numbers
        self._unit_ns = _UNITS_NS.get(keys.time_unit or "")
        self._are_numbers: bool | None = None
        self.dates = Dates(keys.date_order)
        self.assumed_unit_ns: int | None = None  # where only the format's custom chose it
        self.notes: list[str] = []

    def nanoseconds(self, text: str) -> int:
        if self._are_numbers is None and is_number(text):
            self._are_numbers = True
        if self._are_numbers:
            is_whole = text.isdecimal() and len(text) < 30  # a float would round Unix nanoseconds
            return self.of_number(int(text) if is_whole else self._numbers.number(text))
        time_ns = self.dates.nanoseconds(text := text.strip())
        if time_ns is None:
            what = "a date like 2023-11-16 18:15:46.68"
            what = "a number or a date" if self._usual_unit_ns or self._unit_ns else what
            raise ValueError(f"{shown(text)} is not {what}" if text else "it is empty")
        self._are_numbers = False
        return time_ns

    def of_number(self, number: float) -> int:
        if isinstance(number, float) and isnan(number):
            raise ValueError("NaN is not a time")
        unit_ns = self._unit_ns = self._unit_ns or self._unit_for(number)
        if not abs(number) * unit_ns < _MAX_TIME_NS:
            raise ValueError(
                f"{shown(number)} is too large a time in {UNIT_NAMES[unit_ns]}; {_SAY_WHICH}"
            )
        whole, fraction = divmod(number, 1)
        return int(whole) * unit_ns + round(fraction * unit_ns)

    def _unit_for(self, first: float) -> int:
        usual_ns = self._usual_unit_ns
        for unit_ns, name in UNIT_NAMES.items():
            dates = _UNIX_NS if usual_ns in (None, unit_ns) else _RECENT_UNIX_NS
            if dates.start <= first * unit_ns < dates.stop:
                if usual_ns not in (None, unit_ns):
                    self.notes.append(
                        f"the trace's times were read as Unix time in {name}, by their size; "
                        "set workload.time_unit if that is wrong"
                    )
                return unit_ns
        if usual_ns is None:
            raise ValueError(
                f"{shown(first)} is neither a date nor a Unix time, so its unit is unknown; "
                f"{_SAY_WHICH}"
            )
        if abs(first) * usual_ns > _MAX_UPTIME_NS:
            raise ValueError(
                f"{shown(first)} is no Unix time, and too large a start in "
                f"{UNIT_NAMES[usual_ns]}, so its unit is unknown; {_SAY_WHICH}"
            )
        self.assumed_unit_ns = usual_ns
        return usual_ns
