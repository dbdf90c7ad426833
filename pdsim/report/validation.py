"""A validation, for the terminal."""

from pdsim.report.terminal import render_finding
from pdsim.report.text import printable, table
from pdsim.study.validate.result import Comparison, Validation


def render_validation(validation: Validation) -> str:
    if not validation.benchmarks:
        return _render(validation, validation.notes)
    every = validation.benchmarks
    common = [note for note in every[0].notes if all(note in each.notes for each in every)]
    passed = sum(each.verdict == "ok" for each in every)
    closing = [f"note: {note}" for note in common]
    closing.append(f"{validation.verdict}: {passed} of {len(every)} benchmarks are ok")
    parts = [_render(each, [note for note in each.notes if note not in common]) for each in every]
    return "\n\n".join([*parts, printable("\n".join(closing))])


def _render(validation: Validation, notes: list[str]) -> str:
    runs = max(len(row.runs) for row in validation.metrics)
    where = validation.backend + (f" over {validation.transport}" if validation.transport else "")
    heading = ("predicted", "measured", "error", "spread")
    metrics = [
        (*cells(row), outcome(row)) for row in validation.metrics if row.runs or row.tolerance
    ]
    lines = [
        f"{validation.verdict}: {validation.hardware} against {runs} "
        f"{'run' if runs == 1 else 'runs'} of {where}",
        *filter(None, [validation.benchmark]),
        "",
        *table([("", *heading, ""), *metrics], "<>>>><"),
    ]
    if validation.stages:
        stages = [("stage, mean ms", *heading), *map(cells, validation.stages)]
        lines += ["", *table(stages, "<>>>>")]
    lines += ["", *(f"note: {note}" for note in notes)]
    text = printable("\n".join(lines).rstrip())
    return f"{text}\n\n{render_finding(validation.finding)}" if validation.finding else text


def cells(row: Comparison) -> tuple[str, str, str, str, str]:
    digits = 2 if row.unit == "ms" else 0
    predicted, measured = (
        "-" if x is None else f"{x:,.{digits}f}" for x in (row.predicted, row.measured)
    )
    error = "-" if row.error is None else f"{row.error:+.1%}"
    return row.name, predicted, measured, error, "-" if row.spread is None else f"{row.spread:.1%}"


def outcome(row: Comparison) -> str:
    if row.tolerance is None:
        return ""
    limit = f"{100 * row.tolerance:g}%"
    if not row.passed:
        return f"MISSED {limit}"
    return f"within {limit}" if abs(row.error or 0) <= row.tolerance else "within the spread"
