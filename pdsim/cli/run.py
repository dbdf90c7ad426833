"""`pdsim run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, exit_with, show
from pdsim.core.result import Run
from pdsim.protocols.results import ProtocolResult
from pdsim.report.protocol import render_protocol_run
from pdsim.report.store import to_json
from pdsim.report.terminal import render_result


def run(
    scenario: options.ScenarioName,
    backend: options.Backend = "sim",
    transport: options.Transport = None,
    trace: options.Trace = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    perfetto: Annotated[
        Path | None, Option("--perfetto", metavar="FILE", help="Write a trace for ui.perfetto.dev.")
    ] = None,
    json: options.Json = False,
    literal: Annotated[
        bool, Option("--literal", help="Simulate every poll and decode step. Much slower.")
    ] = False,
    timeout: options.Timeout = None,
    engine_python: options.EnginePython = None,
    engine_path: options.EnginePath = None,
    kernels: options.Kernels = None,
    sglang_python: options.SglangPython = None,
) -> None:
    """Run a scenario once, and judge it."""

    def report(outcome: Run) -> None:
        bar.close()
        if isinstance(outcome.result, ProtocolResult) and not json:
            show(render_protocol_run(outcome.result))
        else:
            show(
                to_json(outcome.result) if json else render_result(outcome.result, outcome.requests)
            )

    with ProgressBar("requests") as bar:
        outcome = api.run(
            scenario,
            overrides or (),
            backend=backend,
            transport=transport,
            trace=trace,
            seed=seed,
            kernels=kernels,
            out=out,
            perfetto=perfetto,
            literal=literal,
            timeout_s=timeout,
            sglang_python=sglang_python,
            engine_python=engine_python,
            engine_path=engine_path,
            on_progress=bar.callback,
            on_done=report,
        )
    exit_with(outcome.result.verdict)
