"""What a sweep leaves in its folder."""

from pathlib import Path

from pdsim.core.files import write_atomic
from pdsim.report.html import write_report
from pdsim.report.html.pareto import pareto
from pdsim.report.html.svg import picture
from pdsim.report.store import REPORT_FILE, RESULT_FILE, write_result
from pdsim.report.sweep import objectives_of, sweep_csv
from pdsim.scenario.schema import Scenario
from pdsim.study.sweep.result import SweepResult

TABLE_FILE, PLOT_FILE, SEARCHES_FOLDER = "layouts.csv", "pareto.svg", "searches"
SWEEP_FILES = (RESULT_FILE, REPORT_FILE, TABLE_FILE, PLOT_FILE)


def write_sweep(folder: Path, result: SweepResult, scenario: Scenario, source: object) -> None:
    write_result(folder, result)
    write_atomic(folder / TABLE_FILE, sweep_csv(result))
    figure = pareto(result)
    title = "Goodput per GPU against speed per user" if figure else "No layout has a rate to show"
    write_atomic(
        folder / PLOT_FILE, picture(title, objectives_of(result), [figure] if figure else [])
    )
    write_report(folder, result, scenario, source)
