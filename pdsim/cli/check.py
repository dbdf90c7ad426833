"""`pdsim check`."""

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import exit_with, show
from pdsim.report.protocol import render_check
from pdsim.report.store import to_json


def check(
    scenario: options.ScenarioName,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Try every interleaving of a small flag protocol."""
    result = api.check(
        scenario,
        overrides or (),
        seed=seed,
        out=out,
        on_done=lambda result: show(to_json(result) if json else render_check(result)),
    )
    exit_with(result.verdict)
