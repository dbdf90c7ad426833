"""`pdsim setup`."""

from typing import Annotated

from typer import Argument

from pdsim.backends.engines import set_up
from pdsim.cli import options
from pdsim.cli.output import say, show
from pdsim.report.store import to_json
from pdsim.report.text import printable


def setup(
    engine: Annotated[
        str, Argument(metavar="ENGINE", help="sglang or vllm, or a release as in sglang==0.5.23.")
    ],
    json: options.Json = False,
) -> None:
    """Install SGLang or vLLM in your cache, to run on a CPU."""
    made = set_up(engine, say)
    ready = f"{made['engine']} {made['version']} is ready: {made['python']}"
    show(to_json({"schema": 1, **made}) if json else printable(ready))
