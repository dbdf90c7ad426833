"""`pdsim check`."""

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, exit_with, show
from pdsim.protocols.results import CheckResult
from pdsim.report.protocol import render_check
from pdsim.report.store import to_json


def check(
    scenario: options.ScenarioName,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    kernels: options.Kernels = None,
) -> None:
    """Check an all-reduce in every order of its steps.

    It also checks other protocols in which ranks signal each other through memory.
    """

    def report(result: CheckResult) -> None:
        bar.close()
        show(to_json(result) if json else render_check(result))

    with ProgressBar("states") as bar:
        result = api.check(
            scenario,
            overrides or (),
            seed=seed,
            out=out,
            kernels=kernels,
            on_progress=bar.callback,
            on_done=report,
        )
    exit_with(result.verdict)
