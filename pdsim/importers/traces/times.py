"""A trace's time column: numbers in the format's unit, or dates however they are spelt."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from math import isnan

from pdsim.core.problems import shown
from pdsim.importers.traces.numbers import Numbers, is_number
from pdsim.scenario.workload_schema import DateOrder

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MAX_TIME_NS = 10**19  # three centuries, so Unix time in a finer unit than the format's is refused
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:")
_DATE_AND_CLOCK = re.compile(
    r"(?P<date>.*?)(?:[\s,T_]+(?:at )?(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap]\.?m\.?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?P<offset>[-+]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
_PLAIN_DATES = (
    "%Y %m %d",
    "%Y%m%d",
    *(
        order.replace("M", month)
        for order in ("%d M %Y", "M %d %Y", "%Y M %d", "%d M %y", "M %d %y")
        for month in ("%b", "%B")
    ),
)
_ORDERED_DATES: dict[DateOrder, tuple[str, ...]] = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
}


class Times:
    """The first cell decides between numbers and dates. A failure is a ValueError."""

    def __init__(self, unit_ns: int | None, numbers: Numbers, order: DateOrder | None) -> None:
        self._unit_ns, self._numbers = unit_ns, numbers
        self._orders = {order} if order else set(_ORDERED_DATES)
        self._are_numbers: bool | None = None
        self._first_day: str | None = None
        self._guessed_day: str | None = None
        self._has_naive = self._has_offset = False

    def nanoseconds(self, text: str) -> int:
        if self._are_numbers is None and is_number(text):
            self._are_numbers = True
        if self._are_numbers:
            return self.of_number(self._numbers.number(text))
        moment = self._moment(text.strip())
        self._are_numbers = False
        self._has_naive |= moment.tzinfo is None
        self._has_offset |= bool(moment.utcoffset())
        if self._has_naive and self._has_offset:
            raise ValueError("some times have a time zone and some have none; give all one")
        return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND * 1000

    def of_number(self, number: float) -> int:
        if isinstance(number, float) and isnan(number):
            raise ValueError("NaN is not a time")
        self._unit_ns = self._unit_ns or _unix_unit_ns(number)
        if not abs(number) * self._unit_ns < _MAX_TIME_NS:
            unit = {10**9: "seconds", 10**6: "milliseconds"}.get(self._unit_ns, "Unix time")
            raise ValueError(f"{shown(number)} is too large a time in {unit}; convert the column")
        whole, fraction = divmod(number, 1)  # a float cannot hold Unix time in nanoseconds
        return int(whole) * self._unit_ns + round(fraction * self._unit_ns)

    def _moment(self, text: str) -> datetime:
        if _ISO.match(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        parts = _DATE_AND_CLOCK.fullmatch(text) if len(text) <= 80 else None
        day = self._day(parts["date"]) if parts else None
        if parts and day:
            hour = int(parts["hour"] or 0)
            if parts["half"] and hour <= 12:
                hour = hour % 12 + 12 * (parts["half"][0] in "pP")
            clock = f"{hour:02}:{parts['minute'] or '00'}:{parts['second'] or '00'}"
            with suppress(ValueError):
                return datetime.fromisoformat(
                    f"{day} {clock}.{parts['fraction'] or 0}{parts['offset'] or ''}"
                )
        what = "a number or a date" if self._unit_ns else "a date like 2023-11-16 18:15:46.68"
        raise ValueError(f"{shown(text)} is not {what}" if text else "it is empty")

    def _day(self, text: str) -> date | None:
        readings = _day_readings(text)
        if not readings:
            return None
        if self._orders.isdisjoint(readings):
            raise ValueError(f"{shown(text)} is not {min(self._orders)}, as the other dates are")
        self._orders &= readings.keys()
        days = {readings[order] for order in self._orders}
        # Only differences of time count, so the order does not matter within a single day. With a
        # second day it does, and a guess may already have been handed out.
        self._guessed_day = self._guessed_day or (text if len(days) > 1 else None)
        self._first_day = self._first_day or text
        if self._guessed_day and text != self._first_day:
            raise ValueError(
                f"{shown(self._guessed_day)} could have the day or the month first; "
                "set workload.date_order to day-first or month-first"
            )
        return min(days)

    def forget_guesses(self) -> None:
        """For reading from the start again, with what has been learnt."""
        self._guessed_day = self._first_day = None


@lru_cache(maxsize=512)
def _day_readings(text: str) -> dict[DateOrder, date]:
    words = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)", "", text)
    words = " ".join(re.findall(r"[^\W_]+", words))
    if day := _parse_day(words, _PLAIN_DATES):
        return dict.fromkeys(_ORDERED_DATES, day)
    days = {order: _parse_day(words, patterns) for order, patterns in _ORDERED_DATES.items()}
    return {order: day for order, day in days.items() if day}


def _parse_day(words: str, patterns: tuple[str, ...]) -> date | None:
    for pattern in patterns:
        with suppress(ValueError):
            return datetime.strptime(words, pattern).date()
    return None


def _unix_unit_ns(number: float) -> int:
    """Between 2001 and 2286, the size of a Unix time gives its unit away."""
    for unit_ns in (10**9, 10**6, 10**3, 1):
        if 10**18 <= number * unit_ns < 10**19:
            return unit_ns
    raise ValueError(
        f"{shown(number)} is neither a date nor a Unix time, so its unit is unknown; "
        "for seconds, name the columns arrived_at, num_prefill_tokens and num_decode_tokens"
    )
