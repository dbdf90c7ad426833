"""Predicted against measured."""

from collections.abc import Sequence

from pdsim.report.html.charts import Axis
from pdsim.report.html.svg import Figure, clip, element, line, number, rect, text
from pdsim.study.validate.result import Comparison, Validation

_WIDTH, _LABELS, _VALUES = 1000, 220, 330
_ROW = 36
_LEAST_RANGE, _MOST_RANGE = 0.2, 0.5  # of the error axis, either way


def paired_bars(rows: Sequence[Comparison], shares_a_scale: bool) -> Figure:
    """Two bars for each, with a tick for every real run."""

    def largest(some: Sequence[Comparison]) -> float:
        return max(v or 0 for row in some for v in (row.predicted, row.measured, *row.runs))

    parts = []
    for left, colour, name in ((0, 0, "predicted"), (100, 1, "measured (ticks: each run)")):
        parts += [
            rect(_LABELS + left, 2, 10, 10, f"c{colour}"),
            text(_LABELS + left + 15, 11, name),
        ]
    for index, row in enumerate(rows):
        y, end = 24 + index * _ROW, _WIDTH - _VALUES
        x = Axis(0, largest(rows if shares_a_scale else [row]), _LABELS, end)
        parts.append(text(0, y + 17, clip(row.name, 28), "mono"))
        for below, (colour, value) in enumerate(((0, row.predicted), (1, row.measured))):
            top = y + 13 * below
            parts.append(rect(_LABELS, top, x(value or 0) - _LABELS, 11, f"c{colour}"))
            words = f"{number(value).removesuffix('.00')} {row.unit}"
            parts.append(text(end + 120, top + 10, words, "end"))
        parts += [
            line(x(run), y + 12, x(run), y + 25, "mark", number(run)) for run in row.runs[:32]
        ]
        parts.append(text(end + 190, y + 17, _percent(row.error), f"end bold {_style(row)}"))
        if row.passed is not None:
            outcome = f"{'within' if row.passed else 'outside'} {_allowed(row):.1%}"
            parts.append(text(end + 202, y + 17, outcome, _style(row)))
    return Figure(_WIDTH, 24 + len(rows) * _ROW, "predicted against measured", parts)


def error_grid(validations: dict[str, Validation]) -> Figure:
    """A row for each workload and a column for each judged metric, with its tolerance as a band."""
    judged = {
        (name, row.name): row
        for name, validation in validations.items()
        for row in validation.metrics
        if row.passed is not None and row.error is not None
    }
    metrics = list(dict.fromkeys(metric for _, metric in judged))
    widest = max([max(abs(r.error or 0), _allowed(r)) for r in judged.values()], default=0)
    reach, pitch = min(max(widest, _LEAST_RANGE), _MOST_RANGE), 760 / max(1, len(metrics))
    parts = [text(_LABELS + pitch * (i + 0.5), 12, m, "middle bold") for i, m in enumerate(metrics)]
    for index, name in enumerate(validations):
        y = 22 + index * 40
        parts += [rect(0, y, _LABELS + 760, 40, "band")] * (index % 2 == 0)
        parts.append(text(8, y + 24, clip(name, 28), "mono"))
        for column, metric in enumerate(metrics):
            if row := judged.get((name, metric)):
                left = _LABELS + column * pitch
                x = Axis(-reach, reach, left + 12, left + pitch - 12)
                band, at = min(_allowed(row), reach), x(min(max(row.error or 0, -reach), reach))
                words = f"{number(row.predicted)} / {number(row.measured)} ({_percent(row.error)})"
                parts += [
                    rect(x(-band), y + 5, x(band) - x(-band), 14, "tolerance"),
                    line(x(0), y + 5, x(0), y + 19, "rail"),
                    element("circle", "c0" if row.passed else "c3", cx=at, cy=y + 12, r=4.5),
                    text(x(0), y + 33, words, "middle muted" if row.passed else "middle failure"),
                ]
    return Figure(_LABELS + 760, 22 + len(validations) * 40, "the error of each prediction", parts)


def _allowed(row: Comparison) -> float:
    return max(row.tolerance or 0, row.spread or 0)


def _style(row: Comparison) -> str:
    return {True: "good", False: "failure", None: "muted"}[row.passed]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:+.1%}"
