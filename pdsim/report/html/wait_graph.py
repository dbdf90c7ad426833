"""Who waits for whom, as boxes in two columns. What lies on a cycle is red."""

from dataclasses import dataclass, field
from math import atan2, degrees

from markupsafe import Markup

from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.request import rid_label
from pdsim.report.html.svg import LINE_HEIGHT, Figure, arrowhead, element, fitted, text

MAX_BOXES = 12
_BOX_WIDTH, _GAP, _SIDE, _PADDING = 360, 110, 36, 12


@dataclass
class Box:
    title: str
    lines: list[tuple[str, str]]  # words and their classes
    targets: list[str] = field(default_factory=list)

    def rows(self) -> list[tuple[str, str]]:
        width = _BOX_WIDTH - 2 * _PADDING
        lines = [(self.title, "bold"), *self.lines]
        return [(row, style) for words, style in lines for row in fitted(words, width, 3)]


def wait_graph(finding: Finding) -> Figure | None:
    """Of blocked tasks if there are any, or else of stuck requests and what they need."""
    if finding.waits:
        boxes = _merged(_blocked(finding.waits))
        names = _in_waiting_order(boxes)[:MAX_BOXES]
        half = (len(names) + 1) // 2
        # Down the left and up the right, so that a ring of any length is drawn as a ring.
        return _draw(boxes, names[:half], names[half:][::-1])
    if finding.stuck:
        boxes = _starved(finding.stuck)
        left = [name for name, box in boxes.items() if box.targets][: MAX_BOXES // 2]
        return _draw(boxes, left, list(dict.fromkeys(boxes[name].targets[0] for name in left)))
    return None


def _blocked(waits: list[Wait]) -> dict[str, Box]:
    boxes = {}
    for wait in waits:
        frames = [(f"at {frame.rpartition('/')[2]}", "muted") for frame in wait.stack[-2:][::-1]]
        lines = [(f"blocked in {wait.operation}", ""), *frames]
        boxes[wait.waiter] = Box(wait.waiter, lines, list(wait.waits_for))
    for name in [name for wait in waits for name in wait.waits_for]:
        boxes.setdefault(name, Box(name, [("is not blocked, but never comes", "muted")]))
    return boxes


def _merged(boxes: dict[str, Box]) -> dict[str, Box]:
    """Tasks that stand alike, such as all but one rank of a collective, share a box."""
    waiters: dict[str, set[str]] = {name: set() for name in boxes}
    for name, box in boxes.items():
        for target in box.targets:
            waiters[target].add(name)
    groups: dict[object, list[str]] = {}
    for name, box in boxes.items():
        key = tuple(box.lines), frozenset(box.targets), frozenset(waiters[name])
        groups.setdefault(key, []).append(name)
    firsts = {name: names[0] for names in groups.values() for name in names}
    merged = {}
    for first, *others in groups.values():
        more = f" and {len(others)} more" if len(others) > 1 else "".join(f", {n}" for n in others)
        targets = list(dict.fromkeys(firsts[target] for target in boxes[first].targets))
        merged[first] = Box(first + more, boxes[first].lines, targets)
    return merged


def _starved(stuck: list[Stuck]) -> dict[str, Box]:
    ranks: dict[tuple[int, str, str, str], list[str]] = {}
    for each in stuck:
        ranks.setdefault((each.request, each.queue, each.holds, each.needs), []).append(each.rank)
    boxes = {}
    for key, names in ranks.items():
        request, queue, holds, needs = key
        lines = [(f"holds {holds or 'nothing'}", ""), (f"on {', '.join(names)}", "muted")]
        boxes[repr(key)] = Box(f"{rid_label(request)} in {queue}", lines, [needs])
        boxes[needs] = Box("needs", [(needs, "")])
    return boxes


def _reachable(boxes: dict[str, Box], start: str) -> dict[str, None]:
    """Depth first. It holds `start` only if that lies on a cycle."""
    seen: dict[str, None] = {}
    pending = boxes[start].targets[::-1]
    while pending:
        if (name := pending.pop()) not in seen:
            seen[name] = None
            pending += boxes[name].targets[::-1]
    return seen


def _in_waiting_order(boxes: dict[str, Box]) -> list[str]:
    starts = list(boxes)[: 4 * MAX_BOXES]
    first = next((name for name in starts if name in _reachable(boxes, name)), starts[0])
    return list({first: None} | _reachable(boxes, first) | dict.fromkeys(boxes))


def _draw(boxes: dict[str, Box], left: list[str], right: list[str]) -> Figure:
    height = max(len(boxes[name].rows()) for name in left + right) * LINE_HEIGHT + 2 * _PADDING
    pitch = height + 18
    corners = {
        name: (_SIDE + column * (_BOX_WIDTH + _GAP), 2 + row * pitch)
        for column, names in enumerate((left, right))
        for row, name in enumerate(names)
    }
    reach = {name: _reachable(boxes, name) for name in corners}
    parts = []
    for name, (x, y) in corners.items():
        style = "box cycle" if name in reach[name] else "box"
        parts.append(element("rect", style, x=x, y=y, width=_BOX_WIDTH, height=height, rx=6))
        for row, (words, style) in enumerate(boxes[name].rows()):
            baseline = y + _PADDING + 12 + row * LINE_HEIGHT
            parts.append(text(x + _PADDING, baseline, words, f"mono {style}"))
        for target in dict.fromkeys(boxes[name].targets):
            if target in corners:
                style = "cycle" if name in reach[target] else ""
                parts += _edge(corners[name], corners[target], height, style)
    width = 2 * (_SIDE + _BOX_WIDTH) + _GAP
    return Figure(width, max(len(left), len(right)) * pitch - 14, "who waits for whom", parts)


def _edge(
    source: tuple[int, int], target: tuple[int, int], height: int, style: str
) -> list[Markup]:
    (x1, y1), (x2, y2) = source, target
    is_left = x1 == _SIDE
    if x1 == x2:
        # Round the outside of the column.
        x, bulge = (x1, 4 - _SIDE) if is_left else (x1 + _BOX_WIDTH, _SIDE - 4)
        start, end = y1 + height * 0.65, y2 + height * 0.35
        path = f"M{x} {start:.0f}C{x + bulge} {start:.0f} {x + bulge} {end:.0f} {x} {end:.0f}"
        head = arrowhead(x, end, 0 if is_left else 180, f"head {style}")
    else:
        # The two directions keep apart.
        offset = height / 2 + (-10 if is_left else 10)
        x1, x2 = (x1 + _BOX_WIDTH, x2) if is_left else (x1, x2 + _BOX_WIDTH)
        path = f"M{x1} {y1 + offset:.0f}L{x2} {y2 + offset:.0f}"
        head = arrowhead(x2, y2 + offset, degrees(atan2(y2 - y1, x2 - x1)), f"head {style}")
    return [element("path", f"edge {style}", d=path), head]
