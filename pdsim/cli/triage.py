"""`pdsim triage`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import show
from pdsim.report.store import to_json
from pdsim.report.triage import render_triage
from pdsim.study.triage.result import Triage


def triage(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Logs, stack dumps, scrapes or folders; - is stdin."),
    ],
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Explain a hang from its logs, stacks and metrics.

    It names the first error, and the server or rank that is the likeliest cause.
    """

    def report(result: Triage) -> None:
        show(to_json(result) if json else render_triage(result))

    api.triage(
        ["/dev/stdin" if str(file) == "-" else file for file in files], out=out, on_done=report
    )
