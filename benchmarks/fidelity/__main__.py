"""Sets predictions beside published measurements, with and without their source in the fit.

    python -m benchmarks.fidelity published.json --sample silicon_sample.csv --models FOLDER

It takes about five minutes, prints the tables of reports/fidelity.md, and exits with 1 if a target
is missed. --fit-only prints the constants for pdsim/scenario/engines.py and stops. --record writes
the errors that predictions quote.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.fidelity.fit import OF_EACH, SHARED, fit
from benchmarks.fidelity.rows import Row, published_rows
from benchmarks.fidelity.sample import sample_rows
from pdsim.cli.output import say
from pdsim.scenario.engines import ENGINES
from pdsim.sim.trust import ERRORS_FILE, traits_of

MEDIAN, MEDIAN_LEFT_OUT, NINE_IN_TEN = 0.10, 0.12, 0.25


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def predict(row: Row, engines: dict) -> float:
    say(f"simulating {row.name}")
    return getattr(row.simulate(engines), row.metric)


def median(errors: Iterable[float]) -> float:
    return statistics.median(map(abs, errors))


def within(errors: Sequence[float]) -> int:
    return sum(abs(error) <= NINE_IN_TEN for error in errors)


def summary(errors: Sequence[float]) -> list[str]:
    return [f"{median(errors):.1%}", f"{within(errors)} of {len(errors)}"]


def show_constants(rows: Sequence[Row]) -> None:
    found = fit(rows)
    table(
        ("Constant: bundled / fitted now", *ENGINES),
        [
            (key, *(f"{getattr(ENGINES[e], key)} / {getattr(found[e], key)}" for e in ENGINES))
            for key in SHARED + OF_EACH
        ],
    )


def try_published(rows: Sequence[Row], figures: Sequence[float], more: list[Row]) -> list[float]:
    """Prints both ways, and gives each row's error with its source left out."""
    sources = list(dict.fromkeys(row.sources[0] for row in rows))
    without = {
        source: fit([row for row in (*rows, *more) if source not in row.sources])
        for source in sources
    }
    fitted = [figure / row.published - 1 for row, figure in zip(rows, figures, strict=True)]
    left_out = [predict(row, without[row.sources[0]]) / row.published - 1 for row in rows]
    table(
        ("Row", "Figure", "Published", "Predicted", "Error", "With its source left out"),
        [
            (row.name, row.metric, f"{row.published:,g}", f"{ours:,.1f}", f"{a:+.0%}", f"{b:+.0%}")
            for row, ours, a, b in zip(rows, figures, fitted, left_out, strict=True)
        ],
    )
    lines = []
    for source in (*sources, "All"):
        chosen = [index for index, row in enumerate(rows) if source in ("All", *row.sources)]
        both = ([errors[index] for index in chosen] for errors in (fitted, left_out))
        lines.append((source, *(cell for errors in both for cell in summary(errors))))
    table(("Source", "Median error", "Within 25%", "Left out: median", "Within 25%"), lines)
    return left_out


def try_sample(runs: Sequence[list[Row]]) -> list[tuple[Row, float]]:
    errors = []
    for rows in runs:
        say(f"simulating {rows[0].name}")
        result = rows[0].simulate(ENGINES)
        errors += [(row, getattr(result, row.metric) / row.published - 1) for row in rows]
    groups = defaultdict(lambda: defaultdict(list))
    for row, error in errors:
        for group in (row.scenario["engine"], Path(row.scenario["model"]).name, "All"):
            groups[group][row.metric].append(error)
    table(
        ("Runs not in the fit", "TPOT: median error", "Within 25%", "TTFT", "Within 25%"),
        [
            (group, *(cell for each in groups[group].values() for cell in summary(each)))
            for group in sorted(groups, key=lambda group: (group == "All", group not in ENGINES))
        ],
    )
    return errors


def record(errors: Iterable[tuple[Row, float]]) -> None:
    lines = [
        f"{'ttft' if 'ttft' in row.metric else 'pace'} {100 * error:+.0f} "
        + " ".join(traits_of(row.deployment))
        for row, error in errors
    ]
    heading = "# Written by benchmarks/fidelity: a figure, its error in percent, the run's traits."
    ERRORS_FILE.write_text("\n".join([heading, *lines, ""]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("published", type=Path)
    parser.add_argument("--sample", type=Path, help="from the aisimulate package")
    parser.add_argument("--models", type=Path, help="the folders of the sample's models")
    parser.add_argument("--fit-only", action="store_true")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    if bool(arguments.sample) != bool(arguments.models):
        parser.error("--sample and --models go together")
    rows, fitted_runs, tested_runs = published_rows(arguments.published), [], []
    if arguments.sample:
        fitted_runs, tested_runs = sample_rows(arguments.sample, arguments.models.resolve())
    more = [row for run in fitted_runs for row in run]
    say(f"fitting to {len(rows)} published rows and {len(fitted_runs)} further runs")

    figures = [predict(row, ENGINES) for row in rows]
    for row, figure in zip(rows, figures, strict=True):
        row.level = figure / row.estimate(ENGINES)
    show_constants(rows + more)
    if arguments.fit_only:
        return 0
    left_out = try_published(rows, figures, more)
    tested = try_sample(tested_runs) if tested_runs else []
    if arguments.record:
        record([*zip(rows, left_out, strict=True), *tested])
    fitted = [figure / row.published - 1 for row, figure in zip(rows, figures, strict=True)]
    is_met = median(fitted) <= MEDIAN and within(fitted) >= 0.9 * len(rows)
    return int(not is_met or median(left_out) > MEDIAN_LEFT_OUT)


if __name__ == "__main__":
    sys.exit(main())
