"""`pdsim fuzz`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, exit_with, show
from pdsim.report.fuzz import render_fuzz
from pdsim.report.gate import CiReports
from pdsim.report.store import to_json
from pdsim.search.results import FuzzResult


def fuzz(
    scenario: options.ScenarioName,
    seconds: Annotated[
        float | None,
        Option(
            "--seconds",
            metavar="N",
            min=0,
            help="Stop after N seconds. By default a simulated search stops when it rarely "
            "reaches new states, and any other after 30 seconds.",
        ),
    ] = None,
    examples: Annotated[
        int | None, Option("--examples", metavar="N", min=1, help="Stop after N executions.")
    ] = None,
    keep_going: Annotated[
        bool,
        Option(
            "--keep-going", help="Do not stop at the first finding. Report one for each mechanism."
        ),
    ] = False,
    against: Annotated[
        str | None,
        Option(
            "--against",
            metavar="SCENARIO",
            help="Also search this scenario's scheduler and patches, and label each finding new,"
            " fixed or already there. Only a new one gives exit status 1.",
        ),
    ] = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    backend: options.Backend = "sim",
    transport: options.Transport = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    engine_python: options.EnginePython = None,
    engine_path: options.EnginePath = None,
    kernels: options.Kernels = None,
    against_path: Annotated[
        str | None,
        Option(
            "--against-path",
            metavar="DIR",
            help="A folder with your branch's base. Each finding is labelled new, fixed or "
            "already there, and only a new one gives exit status 1.",
        ),
    ] = None,
    junit: Annotated[
        Path | None, Option("--junit", metavar="FILE", help="Write the result as JUnit XML.")
    ] = None,
    markdown: Annotated[
        Path | None, Option("--markdown", metavar="FILE", help="Write the result as Markdown.")
    ] = None,
    sglang_python: options.SglangPython = None,
) -> None:
    """Search for hangs, leaks and corrupt KV.

    Each finding is reduced to a small scenario, which is saved for `pdsim run` to replay.
    """

    def report(result: FuzzResult) -> None:
        bar.close()
        show(to_json(result) if json else render_fuzz(result))

    reports = CiReports(junit, markdown, scenario)
    with ProgressBar("executions") as bar:
        result = api.fuzz(
            scenario,
            overrides or (),
            seconds=seconds,
            examples=examples,
            keep_going=keep_going,
            against=against,
            backend=backend,
            transport=transport,
            seed=seed,
            kernels=kernels,
            out=out,
            sglang_python=sglang_python,
            engine_python=engine_python,
            engine_path=engine_path,
            against_path=against_path,
            jobs=jobs,
            cluster=cluster,
            on_progress=bar.callback,
            on_done=report,
        )
    reports.write(result)
    exit_with(result.verdict)
