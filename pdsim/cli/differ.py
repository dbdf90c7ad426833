"""`pdsim differ`."""

from typing import Annotated

from typer import Exit, Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, show
from pdsim.report.engines import render_differential
from pdsim.report.store import to_json
from pdsim.study.engines.differential import Differential


def differ(
    scenario: options.ScenarioName,
    examples: Annotated[
        int, Option("--examples", metavar="N", min=1, help="How many scenarios to draw.")
    ] = 100,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    engine_python: options.EnginePython = None,
    sglang_python: options.SglangPython = None,
) -> None:
    """Check that pdsim's imitation of an engine behaves like it.

    It runs drawn scenarios on a model of an SGLang release and on that release, or on pull
    transfers and on vLLM, and exits with 1 if any differ.
    """

    def report(result: Differential) -> None:
        bar.close()
        show(to_json(result) if json else render_differential(result))

    with ProgressBar("scenarios") as bar:
        result = api.differ(
            scenario,
            overrides or (),
            examples=examples,
            seed=seed,
            out=out,
            sglang_python=sglang_python,
            engine_python=engine_python,
            on_progress=bar.callback,
            on_done=report,
        )
    raise Exit(int(result.verdict != "ok"))
