"""The HTML report: one file, with its charts as inline SVG, and no script."""

from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.core.files import write_atomic
from pdsim.report.html.recorder import Recorder
from pdsim.report.store import REPORT_FILE
from pdsim.scenario.load import AnyScenario, dump_scenario

if TYPE_CHECKING:
    from pdsim.report.html.page import Outcome


def write_report(
    folder: Path,
    outcome: "Outcome",
    scenario: AnyScenario,
    source: object,
    recorder: Recorder | None = None,
) -> None:
    """`source` is how the user named the scenario. A serving run needs its recorder."""
    from pdsim.report.html.page import render

    name = Path(source).stem if isinstance(source, str | Path) else "scenario"
    text = dump_scenario(scenario, relative_to=folder)
    write_atomic(folder / REPORT_FILE, render(outcome, name, scenario, text, recorder))
