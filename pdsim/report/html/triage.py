"""The page of a triage, with its timeline."""

from markupsafe import Markup

from pdsim.importers.logs.clock import stamp_of
from pdsim.report.html.page import environment
from pdsim.report.html.svg import Figure, clip, element, line, points, rect, text
from pdsim.report.triage import headline, place_of, wait_sentence
from pdsim.study.triage.result import Lane, Timeline, Triage

_WIDTH, _LEFT, _RIGHT = 1040, 230, 70
_TOP, _LANE = 26, 40
_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)
_MOST_TICKS = 7
_SHORT_QUEUE = 10  # a shorter one must not look like a backlog
_MARKS = {"echo": ("c7", 4), "start": ("c2", 4), "error": ("c1", 5), "first_error": ("c3", 7)}


def render_page(triage: Triage) -> str:
    return (
        environment()
        .get_template("triage.jinja")
        .render(
            result=triage,
            headline=headline(triage),
            figure=_figure(triage.timeline) if triage.timeline else None,
            place_of=place_of,
            wait_sentence=wait_sentence,
        )
    )


def _figure(timeline: Timeline) -> Figure:
    bottom = _TOP + _LANE * len(timeline.lanes)
    length_s = max(timeline.length_s, 1)
    scale = (_WIDTH - _LEFT - _RIGHT) / length_s
    step_s = next((s for s in _STEPS_S if length_s / s <= _MOST_TICKS), length_s / _MOST_TICKS)
    parts = []
    tick_s = -timeline.start_s % step_s
    while tick_s <= length_s:
        x = _LEFT + tick_s * scale
        parts.append(line(x, _TOP - 4, x, bottom, "grid"))
        parts.append(text(x, 14, stamp_of(timeline.start_s + tick_s), "muted middle"))
        tick_s += step_s
    most = max((count for lane in timeline.lanes for _, count in lane.waiting), default=0)
    for index, lane in enumerate(timeline.lanes):
        parts += _lane(timeline, lane, _TOP + _LANE * index, scale, most)
    return Figure(_WIDTH, bottom + 6, "Each rank's batches, queues and errors over time", parts)


def _lane(timeline: Timeline, lane: Lane, top: float, scale: float, most: int) -> list[Markup]:
    base = top + _LANE - 14
    parts = [
        element("text", "mono", clip(lane.who, 29), tip=lane.who, x=0, y=base + 4),
        line(_LEFT, base, _WIDTH - _RIGHT, base, "rail"),
    ]
    for begin_s, end_s in lane.busy_s:
        tip = f"batches until {stamp_of(timeline.start_s + end_s)}"
        width = (end_s - begin_s) * scale + 4
        parts.append(rect(_LEFT + begin_s * scale - 2, base + 7, width, 4, "c0", tip))
    if any(count for _, count in lane.waiting):
        height = (_LANE - 20) / max(most, _SHORT_QUEUE)
        curve = [(_LEFT + at_s * scale, base - 4 - n * height) for at_s, n in lane.waiting]
        parts.append(element("polyline", "c4", points=points(curve)))
        parts.append(text(_WIDTH - _RIGHT + 14, base + 4, f"{lane.waiting[-1][1]:,}", "muted"))
    for mark in sorted(lane.marks, key=lambda each: _MARKS[each.kind][1]):
        style, radius = _MARKS[mark.kind]
        tip = f"{stamp_of(timeline.start_s + mark.at_s)} {mark.text}"
        x = _LEFT + mark.at_s * scale
        parts.append(element("circle", style, tip=tip, cx=x, cy=base, r=radius))
    return parts
