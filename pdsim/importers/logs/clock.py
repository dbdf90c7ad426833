"""Puts the times of all files on one scale, though some have no year and none need have a zone."""

import re
from datetime import UTC, datetime
from functools import lru_cache

_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
_STAMP = re.compile(
    r"(?:(?:(?P<year>\d{4})-)?(?P<month>\d\d?)-?(?P<day>\d\d)"
    rf"|(?P<name>{'|'.join(_MONTHS)}) +(?P<number>\d\d?))"
    r"[ T](?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
)
_LEAP_YEAR = 2024


class Clock:
    """Times are read as they are written, to the second, in the year nearest the first one."""

    def __init__(self) -> None:
        self._first: datetime | None = None
        self._years_off: int | None = None  # where the first had no year, and a later one has
        self.seconds = lru_cache(maxsize=256)(self._seconds)

    def _seconds(self, stamp: str) -> float | None:
        if not (match := _STAMP.match(stamp)):
            return None
        month = _MONTHS.index(match["name"]) + 1 if match["name"] else int(match["month"])
        rest = map(int, (match["day"] or match["number"], *match.group("hour", "minute", "second")))
        day, hour, minute, second = rest
        written = int(match["year"]) if match["year"] else None
        if self._first is None:
            years = [written or _LEAP_YEAR]
        elif written and self._years_off is not None:
            years = [written + self._years_off]
        else:
            years = [self._first.year + shift for shift in (-1, 0, 1)]
        times = []
        for year in years:
            try:
                times.append(datetime(year, month, day, hour, minute, second, tzinfo=UTC))
            except ValueError:
                continue
        if not times:
            return None
        first = self._first = self._first or times[0]
        time = min(times, key=lambda each: abs(each - first))
        if written:
            self._years_off = time.year - written
        return time.timestamp()


def stamp_of(time_s: float) -> str:
    """Without the year, which may have been assumed."""
    return datetime.fromtimestamp(time_s, UTC).strftime("%m-%d %H:%M:%S")
