"""`pdsim sweep`."""

from typing import Annotated, Any

from typer import Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, exit_with, say, show
from pdsim.core.errors import InputError
from pdsim.core.problems import shorten
from pdsim.report.store import to_json
from pdsim.report.sweep import render_sweep
from pdsim.scenario.document import parse
from pdsim.study.sweep.result import SweepResult


def sweep(
    scenario: options.ScenarioName,
    gpus: Annotated[
        str, Option("--gpus", metavar="N,...", help="Try every split and TP size on N GPUs.")
    ] = "",
    tp: Annotated[
        str, Option("--tp", metavar="N,...", help="The TP sizes for --gpus, if not 1,2,4,8.")
    ] = "",
    vary: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=A,B", help="Try these values of a key. Repeatable."),
    ] = None,
    ttft_ms: Annotated[
        float, Option("--ttft-ms", metavar="MS", help="The objective for the first token.")
    ] = 1000,
    tpot_ms: Annotated[
        float, Option("--tpot-ms", metavar="MS", help="The objective for each later token.")
    ] = 50,
    attainment_percent: Annotated[
        float,
        Option(
            "--attainment-percent",
            metavar="N",
            help="The percentage of requests that must meet both objectives.",
        ),
    ] = 90,
    seeds: Annotated[
        int,
        Option("--seeds", metavar="N", help="How many random seeds each layout is searched with."),
    ] = 3,
    requests: Annotated[
        int | None,
        Option(
            "--requests", metavar="N", help="Requests in each run. Too few can hide an overload."
        ),
    ] = None,
    cost_error_percent: Annotated[
        float,
        Option(
            "--cost-error-percent",
            metavar="N",
            help="Check whether the winner changes if predicted times are off by this much. 0 "
            "skips the check.",
        ),
    ] = 20,
    full: Annotated[
        bool, Option("--full", help="Also find the goodput of layouts that cannot win.")
    ] = False,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    trace: options.Trace = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Rank layouts by the highest rate that meets latency objectives."""

    def report(result: SweepResult) -> None:
        bar.close()
        show(to_json(result) if json else render_sweep(result))

    with ProgressBar("searches") as bar:
        result = api.sweep(
            scenario,
            overrides or (),
            gpus=_listed(gpus, "--gpus"),
            tp_sizes=_listed(tp, "--tp"),
            vary=_varied(vary or []),
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
            attainment_percent=attainment_percent,
            seeds=seeds,
            requests=requests,
            cost_error_percent=cost_error_percent,
            full=full,
            jobs=jobs,
            cluster=cluster,
            trace=trace,
            seed=seed,
            out=out,
            on_step=say,
            on_progress=bar.callback,
            on_done=report,
        )
    exit_with(result.verdict)


def _varied(flags: list[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for flag in flags:
        key, _, values = flag.partition("=")
        varied.setdefault(key.strip(), []).extend(_listed(values, f"--vary {shorten(flag)}"))
    return varied


def _listed(text: str, flag: str) -> list[Any]:
    values = parse(f"[{text}]", flag)[0]
    if not isinstance(values, list):
        raise InputError(f"{flag}: expected values between commas, such as 1,2,4")
    return values
