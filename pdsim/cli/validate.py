"""`pdsim validate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import exit_with, say, show
from pdsim.report.store import to_json
from pdsim.report.validation import render_validation
from pdsim.study.validate.result import Validation


def validate(
    scenario: options.ScenarioName,
    backend: Annotated[str, Option("--backend", metavar="NAME", help="gpu or cpu.")] = "gpu",
    transport: options.Transport = None,
    measured: Annotated[
        Path | None,
        Option(
            "--measured",
            metavar="FILE",
            help="A result of bench_serving or `vllm bench serve`, in place of real runs.",
        ),
    ] = None,
    runs: Annotated[int, Option("--runs", metavar="N", min=1, help="How many real runs.")] = 3,
    tolerance: Annotated[
        float,
        Option(metavar="PERCENT", min=0, help="For median TTFT, median TPOT and throughput."),
    ] = 5,
    p99_tolerance: Annotated[float, Option(metavar="PERCENT", min=0, help="For p99 TTFT.")] = 15,
    trace: options.Trace = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    timeout: options.Timeout = None,
) -> None:
    """Compare a prediction with real runs. Exit 1 past the tolerance, or on a finding."""

    def report(validation: Validation) -> None:
        show(to_json(validation) if json else render_validation(validation))

    validation = api.validate(
        scenario,
        overrides or (),
        backend=backend,
        transport=transport,
        measured=measured,
        runs=runs,
        tolerance_percent=tolerance,
        p99_tolerance_percent=p99_tolerance,
        trace=trace,
        seed=seed,
        out=out,
        timeout_s=timeout,
        on_step=say,
        on_done=report,
    )
    if validation.verdict == "mismatch":
        raise typer.Exit(1)
    exit_with(validation.verdict)
