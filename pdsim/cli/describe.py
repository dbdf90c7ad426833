"""`pdsim describe`."""

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import show
from pdsim.report.description import render_description
from pdsim.report.store import to_json


def describe(
    scenario: options.ScenarioName,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Show a scenario's model and KV pools, without running it."""
    description = api.describe(scenario, overrides or ())
    show(to_json(description) if json else render_description(description))
