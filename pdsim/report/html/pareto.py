"""Goodput per GPU against the speed that one user sees."""

from markupsafe import Markup

from pdsim.report.html.charts import Axis
from pdsim.report.html.svg import CHARACTER_WIDTH, Figure, clip, element, line, points, text
from pdsim.report.sweep import rate
from pdsim.study.sweep.result import Ranked, SweepResult

_WIDTH, _HEIGHT = 900, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 24, 40, 42
_MOST_LABELS = 40
_KINDS = {False: ("disaggregated", "c0"), True: ("colocated", "c1")}

Box = tuple[float, float, float, float]  # left, top, right and bottom


def pareto(result: SweepResult) -> Figure | None:
    layouts = [layout for layout in result.layouts if layout.median_tpot_ms]
    if not layouts:
        return None
    x = Axis(0, 1.15 * max(map(_speed, layouts)), _LEFT, _WIDTH - _RIGHT)
    highest = max(layout.highest_per_s / layout.gpus for layout in layouts)
    y = Axis(0, 1.08 * highest, _HEIGHT - _BOTTOM, _TOP)
    places = {each.name: (x(_speed(each)), y(each.goodput_per_gpu)) for each in layouts}
    front = [places[layout.name] for layout in layouts if layout.is_pareto]
    parts = [*_frame(x, y), element("polyline", "c7", points=points(front))]
    for layout in reversed(layouts):
        (left, top), colour = places[layout.name], _KINDS[layout.colocated][1]
        spread = (y(each / layout.gpus) for each in (layout.lowest_per_s, layout.highest_per_s))
        parts.append(line(left, next(spread), left, next(spread), colour))
        tip = f"{layout.name}: {rate(layout.goodput_per_gpu)} per GPU, limited by {layout.limit}"
        radius = 5.5 if layout.is_pareto else 3.5
        parts.append(element("circle", colour, tip=tip, cx=left, cy=top, r=radius))
    label = "goodput per GPU against tokens per second per user"
    return Figure(_WIDTH, _HEIGHT, label, parts + _labels(layouts, places))


def _speed(layout: Ranked) -> float:
    assert layout.median_tpot_ms
    return 1000 / layout.median_tpot_ms


def _frame(x: Axis, y: Axis) -> list[Markup]:
    base = _HEIGHT - _BOTTOM
    under = "output tokens/s per user at that rate (median)"
    parts = [text(0, 14, "goodput per GPU, requests/s", "muted")]
    parts.append(text((_LEFT + _WIDTH) / 2, _HEIGHT - 4, under, "muted middle"))
    for tick in y.ticks(7):
        parts.append(line(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick), "grid"))
        parts.append(text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "muted end"))
    for tick in x.ticks(10):
        parts.append(line(x(tick), base, x(tick), base + 4, "grid"))
        parts.append(text(x(tick), base + 18, f"{tick:g}", "muted middle"))
    for left, (name, colour) in zip((_WIDTH - 330, _WIDTH - 220), _KINDS.values(), strict=True):
        parts += [element("circle", colour, cx=left, cy=10, r=4), text(left + 9, 14, name, "muted")]
    parts += [line(_WIDTH - 134, 10, _WIDTH - 116, 10, "c7")]
    return [*parts, text(_WIDTH - 110, 14, "Pareto front", "muted")]


def _labels(layouts: list[Ranked], places: dict[str, tuple[float, float]]) -> list[Markup]:
    """The front's first. One that would cover a point or another label is left out."""
    taken: list[Box] = [(left - 4, top - 4, left + 4, top + 4) for left, top in places.values()]
    labels = []
    for layout in sorted(layouts, key=lambda layout: not layout.is_pareto)[:_MOST_LABELS]:
        (x, y), name = places[layout.name], clip(layout.name, 60)
        width = len(name) * CHARACTER_WIDTH
        right, left = x + 9, x - 9 - width
        for start, rise in ((right, 7), (left, -7), (right, -7), (left, 7), (x - width / 2, 16)):
            box = (start, y - rise - 7, start + width, y - rise + 7)
            if _LEFT <= start <= _WIDTH - width and not any(_meet(box, each) for each in taken):
                taken.append(box)
                style = "mono halo " + ("bold" if layout.is_pareto else "muted")
                labels.append(text(start, y - rise + 4, name, style))
                break
    return labels


def _meet(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
