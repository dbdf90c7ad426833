"""Histograms, time series and stacked bars."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil, floor, log10
from typing import NamedTuple

from pdsim.report.html.svg import Figure, element, line, number, points, rect, text

_WIDTH, _HEIGHT = 500, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 18, 18, 36
_BINS = 48


class Series(NamedTuple):
    name: str
    colour: int
    values: Sequence[float | None]  # one for each interval
    is_line: bool = False  # otherwise it is stacked on those before it


class Marks(NamedTuple):
    """What is drawn over every chart of a run's time."""

    moments: Sequence[tuple[float, str]] = ()
    still_from_s: float | None = None  # no queue or pool changes after it


@dataclass
class Chart:
    title: str
    figure: Figure
    legend: list[tuple[str, int]] = field(default_factory=list)


class Axis:
    def __init__(
        self, low: float, high: float, start: float, end: float, is_log: bool = False
    ) -> None:
        self.low, self.high = low, high if high > low else low + 1
        self._start, self._end, self._is_log = start, end, is_log

    def __call__(self, value: float) -> float:
        scale = log10 if self._is_log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return self._start + share * (self._end - self._start)

    def ticks(self, about: int) -> list[float]:
        if not self._is_log:
            step = _round_step((self.high - self.low) / about)
            first, last = ceil(self.low / step), floor(self.high / step + 1e-9)
            return [index * step for index in range(first, last + 1)]
        powers = range(floor(log10(self.low)), ceil(log10(self.high)) + 1)
        digits = (1, 2, 5) if len(powers) <= 4 else (1,)
        candidates = [digit * 10.0**power for power in powers for digit in digits]
        return [each for each in candidates if self.low <= each <= self.high]


def histogram(title: str, values_ms: list[float], marks: dict[str, float | None]) -> Chart:
    """The axis is logarithmic where the values span more than 30 times."""
    values = sorted(values_ms)
    low, high = values[0], values[-1]
    is_log = low > 0 and high > 30 * low
    if high - low <= high * 1e-3:
        low, high = low * 0.9, high * 1.1 or 1
    shares = [index / _BINS for index in range(_BINS + 1)]
    edges = [low * (high / low) ** s if is_log else low + (high - low) * s for s in shares]
    cuts = [0, *(bisect_left(values, edge) for edge in edges[1:-1]), len(values)]
    counts = [end - start for start, end in pairwise(cuts)]
    x, y = _x_axis(low, high, is_log), _y_axis(max(counts))
    figure = _frame(title, x, y, "ms, log scale" if is_log else "ms")
    for (start, end), count in zip(pairwise(edges), counts, strict=True):
        if count:
            top, tip = min(y(count), y(0) - 1.5), f"{number(start)} to {number(end)} ms: {count:,}"
            figure.parts.append(rect(x(start), top, x(end) - x(start) - 1, y(0) - top, "c0", tip))
    for row, (name, value) in enumerate(marks.items()):
        if value is not None:
            at = x(min(max(value, low), high))
            is_right = at > _WIDTH * 0.7
            label, style = f"{name} {number(value)}", "halo end" if is_right else "halo"
            figure.parts.append(line(at, 2 + 14 * row, at, y(0), "mark"))
            figure.parts.append(text(at + (-5 if is_right else 5), 11 + 14 * row, label, style))
    return Chart(title, figure)


def over_time(
    title: str,
    edges_s: Sequence[float],
    series: list[Series],
    marks: Marks,
) -> Chart:
    series = [each for each in series if any(each.values)]
    stacks = [[0.0] * (len(edges_s) - 1)]
    for each in series:
        if not each.is_line:
            stacks.append([a + (b or 0) for a, b in zip(stacks[-1], each.values, strict=True)])
    top = max(0, *stacks[-1], *(value or 0 for each in series for value in each.values))
    x, y = _x_axis(0, edges_s[-1]), _y_axis(top)
    figure = _frame(title, x, y, "seconds into the run")
    bands = pairwise(stacks)

    def steps(values: Sequence[float | None]) -> list[tuple[float, float]]:
        spans = zip(pairwise(edges_s), values, strict=True)
        return [(x(at), y(value)) for span, value in spans if value is not None for at in span]

    for each in series:
        tip = f"{each.name}: at most {number(max(value or 0 for value in each.values))}"
        if each.is_line:
            shape, outline = "polyline", steps(each.values)
        else:
            below, above = next(bands)
            shape, outline = "polygon", steps(above) + steps(below)[::-1]
        figure.parts.append(element(shape, f"c{each.colour}", tip=tip, points=points(outline)))
    if marks.still_from_s is not None:
        left, right = x(marks.still_from_s), x(edges_s[-1])
        tip = f"no queue or pool changes after {number(marks.still_from_s)} s"
        figure.parts.append(rect(left, _TOP, right - left, y(0) - _TOP, "still", tip))
        figure.parts.append(text(right - 4, _TOP - 5, "nothing moves", "failure end"))
    for at_s, what in marks.moments:
        figure.parts.append(line(x(at_s), _TOP - 6, x(at_s), y(0), "fault", what))
    return Chart(title, figure, [(each.name, each.colour) for each in series])


def stacked_bar(pieces: list[tuple[str, int, float]], whole_ms: float, width: int) -> Figure:
    """Of (name, colour, milliseconds). `whole_ms` would fill the width."""
    parts, left = [], 0.0
    for name, colour, ms in pieces:
        if ms > 0:
            length = width * ms / whole_ms
            parts.append(rect(left, 0, length, 14, f"c{colour}", f"{name}: {number(ms)} ms"))
            left += length
    return Figure(width, 14, "time in each stage", parts)


def _x_axis(low: float, high: float, is_log: bool = False) -> Axis:
    return Axis(low, high, _LEFT, _WIDTH - _RIGHT, is_log)


def _y_axis(top: float) -> Axis:
    step = _round_step((top or 1) / 4)
    return Axis(0, ceil(top / step - 1e-9) * step, _HEIGHT - _BOTTOM, _TOP)


def _frame(title: str, x: Axis, y: Axis, unit: str) -> Figure:
    base = _HEIGHT - _BOTTOM
    parts = [text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 3, unit, "muted middle")]
    for tick in y.ticks(4):
        parts.append(line(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick), "grid"))
        parts.append(text(_LEFT - 6, y(tick) + 4, _tick_label(tick), "muted end"))
    for tick in x.ticks(7):
        parts.append(line(x(tick), base, x(tick), base + 4, "grid"))
        parts.append(text(x(tick), base + 17, _tick_label(tick), "muted middle"))
    return Figure(_WIDTH, _HEIGHT, title, parts)


def _round_step(least: float) -> float:
    power = 10.0 ** floor(log10(least))
    return next(digit * power for digit in (1, 2, 2.5, 5, 10) if digit * power >= least * 0.999)


def _tick_label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 10 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
