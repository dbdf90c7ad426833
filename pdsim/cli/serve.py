"""`pdsim serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pdsim.api.common import prepare_out, with_seed
from pdsim.cli import options
from pdsim.cli.output import exit_with, say, show
from pdsim.core.errors import InputError
from pdsim.core.files import together
from pdsim.core.findings import Finding
from pdsim.report.html import write_report
from pdsim.report.html.recorder import Recorder
from pdsim.report.store import RUN_FILES, to_json, write_run
from pdsim.report.terminal import render_result
from pdsim.scenario.colocated import refuse_colocated
from pdsim.scenario.load import open_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.serve.server import Server


def serve(
    scenario: options.ScenarioName,
    host: Annotated[
        str,
        Option(
            "--host",
            metavar="ADDRESS",
            help="The address to listen on. The server has no authentication.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        Option("--port", metavar="N", min=0, max=65535, help="The first port; 0 takes free ones."),
    ] = 30000,
    workers: Annotated[
        bool, Option("--workers", help="Give each replica a port, for a PD router of your own.")
    ] = False,
    tokenizer: Annotated[
        Path | None,
        Option("--tokenizer", metavar="PATH", help="A tokenizer.json to count prompts with."),
    ] = None,
    incremental: Annotated[
        bool,
        Option("--incremental-streaming-output", help="Stream only what is new from /generate."),
    ] = False,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Serve a simulated deployment over HTTP in real time. Ctrl-C gives the verdict."""
    try:
        from pdsim.serve import server
    except ModuleNotFoundError as error:
        raise InputError(
            f"`serve` needs {error.name}: pip install 'pdsim-testbed[serve]'"
        ) from None

    with open_scenario(scenario, with_seed(overrides or (), seed)) as loaded:
        if not isinstance(loaded, Scenario):
            raise InputError("`serve` takes a serving scenario; this is a flag protocol")
        refuse_colocated(loaded, "`serve`")
        deployment = resolve(loaded)
        prepare_out(out, RUN_FILES, loaded, scenario)
        recorder = Recorder(deployment)
        settings = server.ServeOptions(
            host, port, workers, tokenizer, [recorder], _tell_finding, incremental
        )
        run = server.serve(deployment, settings, _tell_addresses)
    try:
        if out is not None:
            with together():
                write_run(out, run)
                write_report(out, run, loaded, scenario, recorder)
    finally:
        show(to_json(run.result) if json else render_result(run.result))
    exit_with(run.result.verdict)


def _tell_addresses(server: "Server") -> None:
    lines, flags = [], []
    for worker, port in server.ports.items():
        url = server.url(worker)
        lines.append(f"{f'{worker.role}{worker.replica}' if worker else 'serving'} on {url}")
        if worker:
            flags.append(f"--{worker.role} {url}" + f" {port}" * (worker.role == "prefill"))
    if flags:
        lines.append(
            "route with: python -m sglang_router.launch_router --pd-disaggregation "
            f"--host 127.0.0.1 --port 8000 --prometheus-host 127.0.0.1 {' '.join(flags)}"
        )
    say("\n".join([*lines, "ready; Ctrl-C stops it and gives the verdict"]))


def _tell_finding(finding: Finding) -> None:
    say(f"{finding.verdict}: {finding.summary}")
