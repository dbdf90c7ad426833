"""The steps up to a failure: a row for each, with a dot in the lane of every rank that took it."""

import re
from typing import NamedTuple

from markupsafe import Markup

from pdsim.core.findings import Finding
from pdsim.report.html import svg
from pdsim.report.html.svg import LINE_HEIGHT, Figure, element, line, rect, text

MAX_LANES = 32
_WIDTH, _LEFT = 1000, 84
_RANKS = re.compile(r"(\w+/rank)(\d+(?:,\d+)+)")
_REQUEST = re.compile(r"(?:request|call) (\d+)")
_TARGET = re.compile(r"(?:starts writing .* of|push to) (\S+/rank\d+|rank \d+)")
_REQUEST_COLOURS = (0, 2, 4, 1, 5, 6)


class Row(NamedTuple):
    when: str
    lanes: list[str]
    words: str
    style: str = ""  # `upset` for a fault, `failure` for the end


def lanes(finding: Finding, most_steps: int, width: int = _WIDTH) -> Figure | None:
    if not finding.timeline:
        return None
    rows = _rows(finding, most_steps)
    # Where there are too many, the lanes that fail come first.
    names = list(dict.fromkeys(name for row in rows[::-1] for name in row.lanes))[:MAX_LANES]
    names.sort(key=_lane_order)
    pitch = 64 if len(names) <= 6 else max(14, 384 // len(names))
    xs = {name: _LEFT + pitch * (index + 0.5) for index, name in enumerate(names)}
    words_x = _LEFT + pitch * len(names) + 14
    heads, top = _heads(xs, is_upright=pitch == 64)
    requests = dict.fromkeys(match[1] for row in rows if (match := _REQUEST.search(row.words)))
    colours = dict(zip(requests, _REQUEST_COLOURS * len(requests), strict=False))
    bands, marks, y = [], [], top
    for index, row in enumerate(rows):
        lines = svg.fitted(row.words, width - words_x - 6, 4)
        height = max(1, len(lines)) * LINE_HEIGHT + 6
        if row.style or index % 2 == 0:
            bands.append(rect(0, y, width, height, f"band {row.style}"))
        marks.append(text(_LEFT - 6, y + 15, row.when, "mono muted end"))
        for number, words in enumerate(lines):
            marks.append(text(words_x, y + 15 + number * LINE_HEIGHT, words, f"mono {row.style}"))
        request = _REQUEST.search(row.words)
        colour = 3 if row.style == "failure" else colours[request[1]] if request else 7
        marks += _dots(row, xs, y + 11, colour)
        y += height
    rails = [line(x, top, x, y, "rail") for x in xs.values()]
    is_timed = finding.timeline[0].at_ms is not None
    unit = text(_LEFT - 6, top - 8, "ms" if is_timed else "step", "muted end")
    return Figure(width, y, "what each rank did", [*bands, *rails, unit, *heads, *marks])


def _rows(finding: Finding, most_steps: int) -> list[Row]:
    skipped = max(0, len(finding.timeline) - most_steps)
    rows = [Row("", [], f"… {skipped} earlier steps", "muted")] if skipped else []
    for step, moment in enumerate(finding.timeline[skipped:], skipped + 1):
        when = str(step) if moment.at_ms is None else f"{moment.at_ms:.{3 + (moment.at_ms < 1)}f}"
        style = "upset" if moment.what.startswith("fault") else ""
        rows.append(_row(when, moment.actor, moment.what, style))
    ends: dict[str, list[str]] = {}
    for wait in finding.waits[: 2 * MAX_LANES]:
        whom = f", waiting for {', '.join(wait.waits_for)}" if wait.waits_for else ""
        row = _row("", wait.waiter, f"blocked in {wait.operation}{whom}", "")
        ends.setdefault(row.words, []).extend(row.lanes)
    if not ends:
        ends[f"{finding.verdict}: {finding.summary}"] = re.findall(
            r"\w+/rank\d+|\brank \d+", finding.summary
        )
    return rows + [Row("", names, words, "failure") for words, names in list(ends.items())[:12]]


def _row(when: str, actor: str, what: str, style: str) -> Row:
    """An actor is ranks such as `decode0/rank0,1`, a list of those, or one task of a rank."""
    names: list[str] = []
    task = ""
    for each in actor.split(", "):
        words = each.split() or [""]
        length = 1 if "/" in words[0] or words[0] == "router" else 2
        name, task = " ".join(words[:length]), " ".join(words[length:])
        several = _RANKS.fullmatch(name)
        names += [several[1] + rank for rank in several[2].split(",")] if several else [name]
    return Row(when, names, f"[{task}] {what}" if task else what, style)


def _lane_order(name: str) -> tuple[int, list[str]]:
    side = 0 if name == "router" else 1 if name.startswith("prefill") else 2
    return side, [piece.zfill(8) for piece in re.split(r"(\d+)", name)]


def _heads(xs: dict[str, float], is_upright: bool) -> tuple[list[Markup], int]:
    """The lanes' names, and the height that they take."""
    parts = []
    for name, x in xs.items():
        if is_upright:
            for above, words in enumerate(name.split("/", 1)[::-1]):
                parts.append(text(x, 28 - 14 * above, svg.clip(words, 10), "middle bold"))
        else:
            where = f"translate({x + 4:.0f} 96) rotate(-65)"
            parts.append(element("text", "", svg.clip(name, 18), transform=where))
    return parts, 36 if is_upright else 102


def _dots(row: Row, xs: dict[str, float], y: float, colour: int) -> list[Markup]:
    places = sorted({xs[name] for name in row.lanes if name in xs})
    parts = [element("circle", f"c{colour}", cx=x, cy=y, r=4.5) for x in places]
    target = _TARGET.search(row.words[:400])
    if len(places) == 1 and target and (end := xs.get(target[1], places[0])) != places[0]:
        parts.append(line(places[0], y, end, y, f"c{colour}"))
        parts.append(svg.arrowhead(end, y, 0 if end > places[0] else 180, f"c{colour}"))
    return parts
