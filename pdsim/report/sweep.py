"""A sweep's result, for the terminal and as CSV."""

import csv
import io
import shlex
from collections import defaultdict
from textwrap import fill

from pdsim.report.stages import TTFT_STAGES
from pdsim.report.terminal import render_finding
from pdsim.report.text import csv_text, printable, table
from pdsim.study.sweep.result import CostCase, Dropped, Ranked, SweepResult, Unfit

_MOST_ROWS = 30
_MOST_NAMES = 4

LIMITS = {
    **{stage: f"TTFT: {meaning}" for stage, meaning in TTFT_STAGES.items()},
    "decode_running": "TPOT: decode steps, and on colocated replicas the prompts between them",
    "decode_retracted": "TPOT: retractions from a full KV pool",
    "rejected": "requests that are too long for the pool or the context",
    "failed": "requests that timed out or were hit by a fault",
}

# Scripts read these by name and by position: add new ones at the end.
_COLUMNS = (
    "rank",
    "name",
    "colocated",
    "gpus",
    "goodput_per_gpu",
    "goodput_per_s",
    "lowest_per_s",
    "highest_per_s",
    "limit",
    "ttft_ms",
    "tpot_ms",
    "median_tpot_ms",
    "is_pareto",
    "overrides",
    "reason",
)


def render_sweep(result: SweepResult) -> str:
    """The conclusions come last, where the eye lands."""
    paragraphs = [
        [objectives_of(result), *_ranking(result)],
        table([(f"  {name}", text) for name, text in limits_of(result).items()], "<<"),
        [
            _wrapped(f"does not fit: {names}; {reason}")
            for reason, names in unfit_by_reason(result).items()
        ],
        [_wrapped(f"note: {note}") for note in result.notes],
        [_wrapped(f"trust: {line}") for line in result.trust],
        [render_finding(result.finding)] if result.finding else [],
        [*map(_wrapped, conclusions(result)), *(f"  {case}" for case in changed_cases(result))],
        [f"To run the best: {flags}"] if (flags := flags_of_best(result)) else [],
    ]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def objectives_of(result: SweepResult) -> str:
    objectives = result.objectives
    return (
        f"Goodput: the highest requests/s at which {objectives.attainment_percent:g}% meet "
        f"TTFT {objectives.ttft_ms:,g} ms and TPOT {objectives.tpot_ms:,g} ms."
    )


def limits_of(result: SweepResult) -> dict[str, str]:
    seen = {layout.limit for layout in result.layouts}
    return {name: text for name, text in LIMITS.items() if name in seen}


def unfit_by_reason(result: SweepResult) -> dict[str, str]:
    names = defaultdict(list)
    for layout in result.unfit:
        names[layout.reason].append(layout.name)
    return {reason: _listed(each) for reason, each in names.items()}


def conclusions(result: SweepResult) -> list[str]:
    lines = []
    if result.interrupted:
        lines.append(
            "Interrupted, so this ranking is partial. With --out, the same command resumes it."
        )
    if unbounded := [layout.name for layout in result.layouts if layout.is_unbounded]:
        lines.append(
            f"No winner: {_listed(unbounded)} met the objectives even when a whole run arrived at "
            "once. Give each run more requests, or tighten the objectives."
        )
    if not result.winner:
        return lines or ["No layout meets the objectives, even at a very low rate."]
    best = result.layouts[0]
    lines.append(f"Best: {best.name}, at {rate(best.goodput_per_gpu)} requests/s per GPU.")
    if result.ties:
        lines.append(f"Too close to tell from it: {_listed(result.ties)}.")
    other = next((each for each in result.layouts if each.colocated != best.colocated), None)
    if other:
        kind = "colocated" if other.colocated else "disaggregated"
        share = other.goodput_per_gpu / best.goodput_per_gpu
        lines.append(f"The best {kind} layout, {other.name}, reaches {share:.0%} of that.")
    if result.dropped:
        lines.append(
            f"{len(result.dropped):,} more layouts cannot match the best of their kind, and were "
            "not ranked; --full ranks them."
        )
    if result.winner_changes is not None:
        does = "changes the winner:" if result.winner_changes else "does not change the winner."
        lines.append(f"A {result.cost_error_percent:g}% error in the cost model {does}")
    return lines


def flags_of_best(result: SweepResult) -> str:
    overrides = result.layouts[0].overrides if result.winner else []
    return shlex.join(word for override in overrides for word in ("--set", override))


def changed_cases(result: SweepResult) -> list[str]:
    return [_case(case) for case in result.cost_cases if case.winner != result.winner]


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 or not per_s else f"{per_s:#.3g}"


def sweep_csv(result: SweepResult) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    layouts: list[Ranked | Dropped | Unfit] = [*result.layouts, *result.dropped, *result.unfit]
    for rank, layout in enumerate(layouts, 1):
        row = {name: getattr(layout, name, None) for name in _COLUMNS}
        row["rank"] = rank if isinstance(layout, Ranked) else None
        row["overrides"] = shlex.join(layout.overrides)
        writer.writerow({name: _cell(value) for name, value in row.items()})
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    return csv_text(value) if isinstance(value, str) else value


def _ranking(result: SweepResult) -> list[str]:
    percentile = f"p{result.objectives.attainment_percent:g}"
    head = ("", "layout", "GPUs", "per GPU", "goodput", "over seeds")
    rows: list[tuple[str, ...]] = [(*head, f"{percentile} TTFT", f"{percentile} TPOT", "limit")]
    for rank, layout in enumerate(result.layouts, 1):
        if rank <= _MOST_ROWS or layout.name == result.baseline:
            rows.append((str(rank), *cells(layout)))
    rest = len(result.layouts) + 1 - len(rows)
    more = [f"and {rest:,} more, which --out and --json list"] if rest else []
    return ["", *table(rows, "><>>>>>><"), *more] if result.layouts else []


def cells(layout: Ranked) -> tuple[str, ...]:
    spread = f"{rate(layout.lowest_per_s)} to {rate(layout.highest_per_s)}"
    return (
        layout.name,
        str(layout.gpus),
        "-" if layout.is_unbounded else rate(layout.goodput_per_gpu),
        "-" if layout.is_unbounded else rate(layout.goodput_per_s),
        spread if len(layout.seeds) > 1 and not layout.is_unbounded else "-",
        "-" if layout.ttft_ms is None else rate(layout.ttft_ms),
        "-" if layout.tpot_ms is None else rate(layout.tpot_ms),
        layout.limit or "none found",
    )


def _case(case: CostCase) -> str:
    error = f"prefill {case.prefill_scale - 1:+.0%}, decode {case.decode_scale - 1:+.0%}"
    if case.winner is None:
        return f"{error}: no layout meets the objectives"
    return (
        f"{error}: {case.winner}, with {rate(case.goodput_per_gpu)} per GPU "
        f"against {rate(case.chosen_goodput_per_gpu)}"
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _wrapped(text: str) -> str:
    return fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)
