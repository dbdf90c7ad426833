"""`pdsim schema`."""

from pdsim.cli.output import show
from pdsim.report.store import to_json
from pdsim.scenario.json_schema import json_schema


def schema() -> None:
    """Print the JSON Schema of scenario files, for an editor."""
    show(to_json(json_schema()))
