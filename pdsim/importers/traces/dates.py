"""Dates however they are spelt. dateutil reads them, and the file settles day or month first."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import get_args

from pdsim.core.problems import shown
from pdsim.scenario.workload_schema import DateOrder

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:")
_PAST_THE_HOUR = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d(?:[.,]\d{1,6})?)\d*)?")
_DAY_OR_MONTH = re.compile(r"(?:[A-Za-z]+,? +)?(\d\d?)([-/.]) ?\d\d?\2|(\d\d?) \d\d? \d")


class Dates:
    """A failure is a ValueError."""

    def __init__(self, order: DateOrder | None) -> None:
        self._orders = {order} if order else set(_ORDERS)
        self._first_day: object = None
        self._guessed: str | None = None
        self._has_naive = self._has_offset = False

    def nanoseconds(self, text: str) -> int | None:
        """None if the text is no date."""
        moment = self._moment(text)
        if moment is None:
            return None
        self._has_naive |= moment.tzinfo is None
        self._has_offset |= bool(moment.utcoffset())
        if self._has_naive and self._has_offset:
            raise ValueError("some times have a time zone and some have none; give all one")
        return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND * 1000

    def forget_guesses(self) -> None:
        """For reading from the start again, with what has been learnt."""
        self._guessed = self._first_day = None

    def _moment(self, text: str) -> datetime | None:
        if _ISO.match(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        if len(text) > 80:
            return None
        # dateutil is slow for millions of rows, so it is asked once for each hour.
        hour, seconds = text, 0.0
        if past := _PAST_THE_HOUR.search(text):
            hour = f"{text[: past.start()]}:00{text[past.end() :]}"
            seconds = 60 * int(past[1]) + float((past[2] or "0").replace(",", "."))
        readings = _readings(hour)
        return self._choose(readings, text) + timedelta(seconds=seconds) if readings else None

    def _choose(self, readings: dict[DateOrder, datetime], text: str) -> datetime:
        if self._orders.isdisjoint(readings):
            raise ValueError(f"{shown(text)} is not {min(self._orders)}, as the other dates are")
        self._orders &= readings.keys()
        moments = {readings[order] for order in self._orders}
        moment = min(moments)
        # Only differences of time count, so the order does not matter within a single day. With a
        # second day it does, and a guess may already have been handed out.
        day = {each.date() for each in moments}
        self._guessed = self._guessed or (text if len(moments) > 1 else None)
        self._first_day = self._first_day or day
        if self._guessed and day != self._first_day:
            raise ValueError(
                f"{shown(self._guessed)} could have the day or the month first; "
                "set workload.date_order to day-first or month-first"
            )
        return moment


@lru_cache(maxsize=4096)
def _readings(text: str) -> dict[DateOrder, datetime]:
    """Its value under each order that it could have."""
    # dateutil would take GMT+1 for an hour behind, as POSIX does and no log means.
    text = re.sub(r"(?i)(UTC|GMT)\s*(?=[-+]\d)", "", text).replace("_", " ")
    ordered = _DAY_OR_MONTH.match(text)
    if not ordered:
        moment = _parse(text, day_first=False)
        return dict.fromkeys(_ORDERS, moment) if moment else {}
    readings = {}
    for order in _ORDERS:
        day_first = order == "day-first"
        moment = _parse(text, day_first)  # which takes the other order where this one cannot be
        if moment and (moment.day if day_first else moment.month) == int(ordered[1] or ordered[3]):
            readings[order] = moment
    return readings


def _parse(text: str, day_first: bool) -> datetime | None:
    from dateutil.parser import parse

    with suppress(ValueError, ArithmeticError):
        # What the text leaves out comes from the default, so two that differ expose it.
        one, other = (
            parse(text, default=default, dayfirst=day_first, tzinfos=_offset)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
        one.utcoffset()  # raises on one of a day or more
        return one if one == other else None
    return None


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:
        raise ValueError("a zone's name stands for several offsets")
    return seconds
