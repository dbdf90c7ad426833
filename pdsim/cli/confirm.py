"""`pdsim confirm`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import exit_with, say, show
from pdsim.report.engines import render_confirmation
from pdsim.report.store import to_json
from pdsim.study.engines.confirm import Confirmation


def confirm(
    scenario: options.ScenarioName,
    backend: Annotated[str, Option("--backend", metavar="NAME", help="sglang or vllm.")] = "sglang",
    transport: options.Transport = None,
    reproducer: Annotated[
        Path | None,
        Option(
            "--reproducer",
            metavar="FILE",
            help="Write a test that reproduces the bug without pdsim installed.",
        ),
    ] = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    timeout: options.Timeout = None,
    engine_python: options.EnginePython = None,
    engine_path: options.EnginePath = None,
    sglang_python: options.SglangPython = None,
) -> None:
    """Reproduce a bug on SGLang or vLLM.

    It also runs a control without the bug's trigger, and exits with 1 if the bug shows.
    """

    def report(confirmation: Confirmation) -> None:
        show(to_json(confirmation) if json else render_confirmation(confirmation))

    confirmation = api.confirm(
        scenario,
        overrides or (),
        seed=seed,
        out=out,
        timeout_s=timeout,
        sglang_python=sglang_python,
        backend=backend,
        transport=transport,
        engine_python=engine_python,
        engine_path=engine_path,
        reproducer=reproducer,
        on_step=say,
        on_done=report,
    )
    exit_with(confirmation.verdict)
